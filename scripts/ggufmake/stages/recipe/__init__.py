"""Tuned files: the most faithful that fit a size. The stages are options, sensitivity and tune, in that order."""
