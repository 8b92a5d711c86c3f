"""Proofs that a conversion is faithful to its source. A check only reads."""
