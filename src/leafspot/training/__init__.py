"""A Trainer with suitable defaults, and its callbacks."""

from leafspot.training.callbacks import BestWeights, LastWeights

__all__ = ["BestWeights", "LastWeights"]
