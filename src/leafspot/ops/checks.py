"""Checks on tensor values whose violation would give a wrong result without an error."""

import torch
from torch import Tensor

from leafspot.errors import LeafspotError

_PIXEL_TOLERANCE = 0.25  # interpolation and added noise overshoot [0, 1]


def check_pixel_range(images: Tensor) -> None:
    """Raise if float `images` are normalised, or range up to 255."""
    if images.is_floating_point() and not torch.compiler.is_compiling():
        minimum, maximum = torch.stack([images.amin(), images.amax()]).tolist()
        if not (minimum >= -_PIXEL_TOLERANCE and maximum <= 1 + _PIXEL_TOLERANCE):
            raise LeafspotError(
                f"Float images must lie in [0, 1], but these span [{minimum:g}, {maximum:g}]. "
                "Do not normalise them: the model does that itself."
            )


def check_finite(values: Tensor, description: str) -> None:
    """Raise if `values`, the output of a network, contain NaN or infinity."""
    if not torch.compiler.is_compiling() and not values.isfinite().all():
        raise LeafspotError(
            f"NaN or infinity in {description}: training has diverged. "
            "Train a new model with a lower learning_rate."
        )
