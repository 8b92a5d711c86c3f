"""Compares a model's files, and recommends one."""
