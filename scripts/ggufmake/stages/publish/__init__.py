"""Gathers a model's files into a folder that is ready to ship."""
