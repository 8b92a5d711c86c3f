"""The calibration corpus, and the importance matrix that is measured on it."""
