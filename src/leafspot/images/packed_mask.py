"""Masks as results store them: compressed, at the resolution at which they were computed."""

import zlib

import cv2
import numpy as np
import torch


class PackedMask:
    """A compressed mask or label map that spans a whole photo, at any resolution.

    Args:
        values: (H, W), bool or integers from 0 to 255.

    Examples:
        >>> leafspot.PackedMask(torch.tensor([[0, 2]])).unpack((4, 1)).tolist()
        [[0, 0, 2, 2]]
    """

    def __init__(self, values: torch.Tensor) -> None:
        self.shape, self.is_binary = tuple(values.shape), values.dtype == torch.bool
        self._packed = zlib.compress(values.to("cpu", torch.uint8).contiguous().numpy().data, 1)

    def unpack(self, size: tuple[int, int]) -> torch.Tensor:
        """Return the values resized to `size`, a (width, height): bool if they were, else uint8."""
        values = np.frombuffer(zlib.decompress(self._packed), np.uint8).reshape(self.shape)
        if self.is_binary:  # bilinear interpolation keeps diagonal edges smooth
            return torch.from_numpy(cv2.resize(values * np.uint8(255), size) > 127)
        return torch.from_numpy(cv2.resize(values, size, interpolation=cv2.INTER_NEAREST_EXACT))
