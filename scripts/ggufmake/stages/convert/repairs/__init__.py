"""Corrections to the converter's plan, made before the file is written."""
