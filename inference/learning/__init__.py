"""Learning a model's hyperparameters from segmentations that people have made."""
