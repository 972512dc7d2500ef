"""Random transforms of an image with its boxes or mask. Only this file imports albumentations.

Every draw comes from torch's generator, which Lightning seeds for each worker and epoch.
"""

import os
import random
from functools import cache
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch

from leafspot.images.conversion import PADDING, Pixels, Size

_LIGHTING_LIMITS, _LIGHTING_PROBABILITY = (0.08, 0.15), 0.8  # brightness and contrast
_MIN_CROP_FRACTION = 0.7  # of the height and of the width
_MAX_SHIFT_FRACTION = 0.03  # of the window, in addition to the slack that zooming leaves


@cache
def import_albumentations() -> Any:
    """Import albumentations without its update check, which connects to PyPI."""
    with patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):
        import albumentations
    return albumentations


def make_default_transforms() -> list[Any]:
    """Return flips, quarter turns and lighting changes. Hue identifies the disease, and is kept."""
    library = import_albumentations()
    lighting = library.RandomBrightnessContrast(*_LIGHTING_LIMITS, p=_LIGHTING_PROBABILITY)
    return [library.D4(), lighting]


def make_field_transforms() -> list[Any]:
    """Return transforms that give a laboratory's leaves the scales, angles and light of a field."""
    library = import_albumentations()
    zooms = [
        library.Affine(scale=scale, rotate=(-45, 45), keep_ratio=True, p=probability)
        for scale, probability in (((0.5, 1), 0.4), ((1.2, 2.2), 0.6))
    ]
    colours = library.ColorJitter((0.85, 1.3), (0.9, 1.5), (0.8, 1.9), (-0.03, 0.03), p=1)
    return [library.D4(), library.OneOf(zooms, p=1), colours]


class Augmenter:
    """Applies albumentations transforms to an image and, if `with_boxes`, to its boxes."""

    def __init__(self, transforms: Any, with_boxes: bool = False) -> None:
        library = import_albumentations()
        # `OneOf` and the other compositions can be iterated, which would apply every member.
        is_single = isinstance(transforms, library.BasicTransform | library.BaseCompose)
        transforms = [transforms] if is_single else list(transforms)
        is_spatial = not all(isinstance(t, library.ImageOnlyTransform) for t in transforms)
        self.moves_boxes = with_boxes and is_spatial
        params = library.BboxParams("pascal_voc", ["indices"], min_visibility=0.3, clip=True)
        self.pipeline = library.Compose(transforms, params if self.moves_boxes else None)

    def __repr__(self) -> str:
        return f"Augmenter({self.pipeline})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Call `import_albumentations` in a new process before unpickling the transforms."""
        return Augmenter, ([],), vars(self)

    def transform_image(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        return self._apply_pipeline(rng, image=pixels)["image"]

    def transform_with_mask(
        self, pixels: Pixels, mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[Pixels, np.ndarray]:
        """Return the pixels and the uint8 (H, W) mask, which takes nearest-neighbour values."""
        outputs = self._apply_pipeline(rng, image=pixels, mask=mask)
        return outputs["image"], outputs["mask"]

    def transform_with_boxes(
        self, pixels: Pixels, boxes: np.ndarray, rng: np.random.Generator
    ) -> tuple[Pixels, np.ndarray, np.ndarray]:
        """Return the pixels, the boxes that remain visible, and their indices in `boxes`."""
        if not self.moves_boxes:
            return self.transform_image(pixels, rng), boxes, np.arange(len(boxes))
        outputs = self._apply_pipeline(
            rng, image=pixels, bboxes=boxes, indices=[*range(len(boxes))]
        )
        boxes = np.reshape(outputs["bboxes"], (-1, 4))
        return outputs["image"], boxes, np.array(outputs["indices"], int)

    def _apply_pipeline(self, rng: np.random.Generator, **inputs: Any) -> dict[str, Any]:
        # Shared generators: `set_random_seed` would give every transform the same draws.
        self.pipeline.set_random_state(rng, random.Random(int(rng.integers(2**31))))
        outputs = self.pipeline(**inputs)
        if (dtype := outputs["image"].dtype) != np.uint8:
            raise TypeError(
                f"augment must return uint8 arrays, not {dtype}. Remove Normalize and ToTensorV2: "
                "the model normalises its input."
            )
        return outputs


class DefaultBoxAugmenter(Augmenter):
    """Applies `make_default_transforms` directly in OpenCV, without albumentations' overhead."""

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "DefaultBoxAugmenter()"

    def __reduce__(self) -> tuple[Any, ...]:
        return DefaultBoxAugmenter, ()

    def transform_with_boxes(
        self, pixels: Pixels, boxes: np.ndarray, rng: np.random.Generator
    ) -> tuple[Pixels, np.ndarray, np.ndarray]:
        image: Any = pixels
        is_transposed, *is_flipped = rng.random(3) < 0.5
        corners = boxes.reshape(-1, 2, 2).copy()
        if is_transposed:
            image, corners = cv2.transpose(image), corners[..., ::-1]
        for axis in np.flatnonzero(is_flipped):
            image = cv2.flip(image, 1 - int(axis))
            corners[..., axis] = image.shape[1 - axis] - corners[:, ::-1, axis]
        if rng.random() < _LIGHTING_PROBABILITY:
            brightness, contrast = rng.uniform(-1, 1, 2) * _LIGHTING_LIMITS
            levels = np.arange(256) * (1 + contrast) + 255 * brightness
            image = cv2.LUT(image, levels.clip(0, 255).astype(np.uint8))
        return image, np.ascontiguousarray(corners).reshape(-1, 4), np.arange(len(boxes))


def make_rng() -> np.random.Generator:
    """Return a NumPy generator seeded from torch's."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def sample_window(
    pixels: Pixels, boxes: np.ndarray, size: Size, zoom: float, rng: np.random.Generator
) -> tuple[Pixels, np.ndarray]:
    """Return a random window of `size`, scaled by up to `zoom` either way, and unclipped boxes.

    If the window is much smaller than the image, half of the windows are placed on a box.
    """
    scale, window_size = zoom ** rng.uniform(-1, 1), np.array(size)
    slack = window_size - scale * np.array(pixels.shape[1::-1])
    low, high = np.minimum(slack, 0), np.maximum(slack, 0)
    if len(boxes) and (slack < -window_size / 2).any() and rng.random() < 0.5:
        centre = rng.choice(boxes).reshape(2, 2).mean(0) * scale
        shift = (rng.uniform(0.1, 0.9, 2) * window_size - centre).clip(low, high)
    else:
        shift = rng.uniform(low, high)
    if zoom > 1:
        shift += rng.uniform(-_MAX_SHIFT_FRACTION, _MAX_SHIFT_FRACTION, 2) * window_size
    else:
        shift = shift.round()
    # OpenCV puts a pixel's centre at integer coordinates, and boxes put its corner there.
    matrix = np.column_stack([np.eye(2) * scale, shift + (scale - 1) / 2])
    window = cv2.warpAffine(pixels, matrix, size, borderValue=(PADDING,) * 3)
    return window.astype(np.uint8, copy=False), boxes * scale + np.tile(shift, 2)


def sample_crop(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Return a large random crop of a classifier's image. A small one could miss the lesion."""
    shape = np.array(pixels.shape[:2])
    height, width = np.ceil(shape * rng.uniform(_MIN_CROP_FRACTION, 1, 2)).astype(int)
    top, left = rng.integers(0, shape - (height, width) + 1)
    return pixels[top : top + height, left : left + width]
