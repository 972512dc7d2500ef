"""Rectangular crops of an image, and the resizing of images and maps.

An image is (3, H, W), uint8 or float in [0, 1]. A `shape` is (height, width).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from leafspot.images.conversion import to_float


class Crop(NamedTuple):
    """An `xyxy` rectangle in integer pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_box(
        cls, box: Sequence[float], shape: Sequence[int], margin: float = 0, min_padding: float = 0
    ) -> Crop:
        """Return a non-empty crop that encloses `box`, clipped to `shape`.

        Each edge is padded by the fraction `margin` of the box, or `min_padding` pixels if more.
        """
        spans = []
        for start, end, length in zip(box[:2], box[2:], shape[::-1], strict=True):
            padding = max(margin * (end - start), min_padding)
            first = min(max(math.floor(start - padding), 0), length - 1)
            spans.append((first, min(max(math.ceil(end + padding), first + 1), length)))
        return cls(spans[0][0], spans[1][0], spans[0][1], spans[1][1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def extract(self, values: Tensor) -> Tensor:
        """Return the view of (..., H, W) `values` that the crop covers."""
        return values[..., self.top : self.bottom, self.left : self.right]

    def compute_centre_distances(
        self, box: Sequence[float], grid_size: int, device: torch.device
    ) -> Tensor:
        """Return the (2, n, n) Euclidean and Chebyshev distances from the centre of `box`.

        The grid spans the crop. Distances are normalised so that the edges of `box` are at 1.
        """
        centres = (torch.arange(grid_size, device=device) + 0.5) / grid_size
        x, y = (
            (2 * (self[i] + centres * (self[i + 2] - self[i])) - box[i] - box[i + 2])
            / max(box[i + 2] - box[i], 1)
            for i in (0, 1)
        )
        x, y = torch.meshgrid(x.abs(), y.abs(), indexing="xy")
        return torch.stack([x.hypot(y), x.maximum(y)])


def resize_image(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize with antialiasing, and return floats in [0, 1]."""
    has_uint8_kernel = image.is_cpu and image.dtype == torch.uint8
    return to_float(resize(image if has_uint8_kernel else to_float(image).float(), list(shape)))


def resize_map(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate (..., H, W) `values` bilinearly, without antialiasing, and return floats."""
    return resize(values.float()[None], list(shape), antialias=False)[0]


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean over the last two axes."""
    return (values * weights).sum((-2, -1)) / (weights.sum((-2, -1)) + 1e-6)


def compute_mask_box(mask: Tensor) -> Tensor | None:
    """Return the tight `xyxy` box of an (H, W) mask, or None if it is empty."""
    rows, columns = (mask.any(axis).nonzero()[:, 0] for axis in (1, 0))
    return (
        torch.stack([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]).float()
        if len(rows)
        else None
    )
