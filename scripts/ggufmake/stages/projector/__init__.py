"""The file that lets a model see or hear."""
