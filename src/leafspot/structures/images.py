"""Images of different sizes as one tensor."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from leafspot.images.conversion import PADDING, get_image_size, to_float


class ImageBatch(NamedTuple):
    """B images, padded with grey on the right and at the bottom to H × W pixels.

    Attributes:
        pixels: (B, 3, H, W), uint8 or float in [0, 1].
        sizes: (B, 2): each image's width and height before padding.

    Examples:
        >>> batch = ImageBatch.from_images([torch.rand(3, 40, 70), torch.rand(3, 80, 50)])
        >>> batch.pixels.shape, batch.sizes.tolist()
        (torch.Size([2, 3, 96, 96]), [[70, 40], [50, 80]])
    """

    pixels: Tensor
    sizes: Tensor

    @classmethod
    def from_images(cls, images: Sequence[Tensor], size_divisor: int = 32) -> ImageBatch:
        """Pad (3, h, w) `images`, so that H and W are multiples of `size_divisor`."""
        sizes = [get_image_size(image) for image in images]
        # Two cells at least: batch norm cannot train on one.
        width, height = (
            torch.sym_max((reduce(torch.sym_max, lengths) + size_divisor - 1) // size_divisor, 2)
            * size_divisor
            for lengths in zip(*sizes, strict=True)
        )
        grey = float(PADDING)
        if any(image.is_floating_point() for image in images):  # otherwise uint8 copies faster
            images, grey = list(map(to_float, images)), PADDING / 255
        padded = [
            pad(image.permute(1, 2, 0), (0, 0, 0, width - w, 0, height - h), value=grey)
            for image, (w, h) in zip(images, sizes, strict=True)
        ]
        pixels = torch.stack(padded).permute(0, 3, 1, 2)
        return cls(pixels, torch.tensor(sizes, device=pixels.device))
