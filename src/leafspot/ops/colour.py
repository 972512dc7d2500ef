"""Colour transforms and vegetation indices of (..., 3, H, W) RGB in [0, 1]."""

import torch
from torch import Tensor


def to_opponent_colours(rgb: Tensor) -> Tensor:
    """Return lightness, green-red and blue-yellow channels, each with a range of about 1."""
    red, green, blue = rgb.unbind(-3)
    lightness = (red + green + blue) / 3
    gain = 1.5 / (lightness + 1)  # shade reduces chroma too
    chroma = (2 * gain * (red - green), 1.5 * gain * ((red + green) / 2 - blue))
    return torch.stack([lightness - 0.5, *chroma], -3)


def compute_vegetation_score(rgb: Tensor) -> Tensor:
    """Return (..., H, W): near 1 from green to yellow, and near 0 for soil, skin, paper and sky."""
    red, green, blue = rgb.unbind(-3)
    excess_green = torch.minimum(2 * green - red - blue, 2 * (green - blue)) / (rgb.sum(-3) + 0.1)
    return torch.sigmoid((excess_green - 0.08) * 60)


def compute_yellowness(rgb: Tensor) -> Tensor:
    """Return (..., H, W): near 1 for living or dead leaves, and near 0 for white, grey and blue."""
    red, green, blue = rgb.unbind(-3)
    return torch.sigmoid(((torch.maximum(red, green) - blue) / (rgb.sum(-3) + 0.1) - 0.07) * 50)


def to_greyscale(rgb: Tensor) -> Tensor:
    """Return (..., H, W) luma from 0 to 255, by the weights of ITU-R 601."""
    red, green, blue = rgb.unbind(-3)
    return (red * 76.245).add_(green, alpha=149.685).add_(blue, alpha=29.07)
