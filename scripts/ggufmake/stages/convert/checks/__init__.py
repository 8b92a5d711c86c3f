"""Proofs that a conversion is faithful to its source."""
