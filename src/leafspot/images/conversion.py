"""Sizes, and conversion between pixel arrays and tensors.

A `Size` is (width, height). `Pixels` are a uint8 (H, W, 3) array; an image tensor is (3, H, W).
"""

import numpy as np
import torch
from torch import Tensor

PADDING = 114  # the grey level around an image, in training and prediction alike

type Size = tuple[int, int]
type Pixels = np.typing.NDArray[np.uint8]


def fit_size(size: Size, long_side: int, enlarge: bool = True) -> Size:
    """Scale `size`, keeping its aspect ratio, so that its maximum is `long_side`."""
    scale = long_side / max(size) if enlarge or long_side < max(size) else 1
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def get_image_size(image: Tensor) -> Size:
    return image.shape[-1], image.shape[-2]


def to_tensor(pixels: Pixels) -> Tensor:
    """Return a uint8 (3, H, W) view of `pixels`."""
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def to_pixels(image: Tensor) -> Pixels:
    return to_uint8(image.permute(1, 2, 0).numpy(force=True))


def to_float(image: Tensor) -> Tensor:
    """Return a uint8 or float `image` as floats in [0, 1]."""
    return image if image.is_floating_point() else image.float().div_(255)


def to_uint8(values: np.ndarray) -> Pixels:
    """Convert uint16 samples, other integers up to 255, or floats in [0, 1] to 8 bits."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.itemsize == 2:
        return check_16_bit_range((values >> 8).astype(np.uint8))
    maximum = 1 if values.dtype.kind in "fb" else 255
    if not (values.min() >= -0.01 and values.max() <= maximum + 0.01):
        raise ValueError(f"{values.dtype} values must lie in [0, {maximum}], not be normalised")
    return np.rint(values.clip(0, maximum) * (255 / maximum)).astype(np.uint8)


def check_16_bit_range(high_bytes: Pixels) -> Pixels:
    """Return `high_bytes`, or raise if their colour samples may have fewer than 16 bits.

    Sensors write 10, 12 or 14 bits into 16-bit samples, and the file does not say how many.
    """
    if np.atleast_3d(high_bytes)[..., :3].max() < 1 << 6:
        raise ValueError(
            "its 16-bit values are all below 16384, as unscaled 8- to 14-bit data is. Scale them "
            "to the range 0 to 65535, or save the photo in 8 bits"
        )
    return high_bytes
