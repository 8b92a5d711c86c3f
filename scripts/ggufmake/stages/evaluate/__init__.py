"""Stages: measure how closely each file follows the unquantized model, how fast it runs and what memory it needs."""
