"""The texts on which a model is calibrated and evaluated."""
