"""Five published methods. Each function takes a dataset's root, and returns a `Recipe` to fit."""

# A checkpoint's model class is looked up by name in this module, whichever file defines it.
from leafspot.recipes.base import Recipe
from leafspot.recipes.field import field_diagnosis
from leafspot.recipes.maize_detection import MaizeDetector, maize_detector
from leafspot.recipes.maize_features import MaizeScratch, MaizeTransfer, maize_transfer
from leafspot.recipes.rice import RiceCNN, rice_cnn
from leafspot.recipes.tea import TeaDetector, tea_detector

__all__ = [
    "MaizeDetector",
    "MaizeScratch",
    "MaizeTransfer",
    "Recipe",
    "RiceCNN",
    "TeaDetector",
    "field_diagnosis",
    "maize_detector",
    "maize_transfer",
    "rice_cnn",
    "tea_detector",
]
