"""Severity as a function of leaves, their lesions and a scale, wherever the masks come from.

All masks of a photo are on one (H, W) grid, which spans the photo at any resolution.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leafspot.images.conversion import Size
from leafspot.images.decoding import Photo
from leafspot.images.packed_mask import PackedMask
from leafspot.ops.crops import Crop
from leafspot.results import LeafSeverity, Severity
from leafspot.structures import Leaf

type Lesion = tuple[Crop, Tensor, int]  # a crop of the grid, the bool mask within it, and a label

MAX_LABEL = 255  # the limit on leaves in a photo, and on classes, as maps are uint8


def make_leaf_map(leaves: Sequence[Leaf], grid_size: Size, size: Size) -> Tensor:
    """Return the `leaf_map` of a photo of `size`, at `grid_size`. Overlaps go to the first leaf."""
    leaf_map = torch.zeros(grid_size[::-1], dtype=torch.uint8)
    for index, leaf in reversed(list(enumerate(leaves))):
        leaf_map.masked_fill_(leaf.get_mask(grid_size, size), index + 1)
    return leaf_map


def measure_leaves(
    photo: Photo,
    size: Size,
    leaf_map: Tensor,
    leaf_boxes: Sequence[Tensor],
    lesions: Iterable[Lesion],
    class_names: Sequence[str],
    pixels_per_mm: float | None = None,
) -> Severity:
    """Measure the area of each leaf and of each lesion on it.

    A pixel counts once, for the first lesion that has it, and on the leaf that it lies on. Lesion
    pixels off the leaves do not count. Leaves and lesions that have no pixels are omitted.

    Args:
        photo: Stored in the result.
        size: The (width, height) of the full-size photo.
        leaf_map: Uint8 (H, W): 0 for background, else 1 + the index of a leaf.
        leaf_boxes: The box of each leaf, in pixels of the full-size photo.
        lesions: In descending order of priority.
        class_names: The classes that the labels index.
        pixels_per_mm: The scale of the full-size photo. Without it, areas are in its pixels.
    """
    pixel_area = size[0] * size[1] / leaf_map.numel() / (pixels_per_mm or 1) ** 2
    unit = "px" if pixels_per_mm is None else "mm2"
    leaves = {
        number: LeafSeverity(area, {name: [] for name in class_names}, unit, leaf_boxes[number - 1])
        for number, area in _compute_areas(leaf_map, pixel_area).items()
    }
    leaf_mask, lesion_map = leaf_map > 0, torch.zeros_like(leaf_map)
    for crop, mask, label in lesions:
        is_counted = mask & crop.extract(leaf_mask) & (crop.extract(lesion_map) == 0)
        crop.extract(lesion_map).masked_fill_(is_counted, label + 1)
        for number, area in _compute_areas(crop.extract(leaf_map) * is_counted, pixel_area).items():
            leaves[number].lesion_sizes[class_names[label]].append(area)
    return Severity(
        photo,
        size,
        class_names,
        leaf_area=sum(leaf.leaf_area for leaf in leaves.values()),
        lesion_sizes={
            name: [area for leaf in leaves.values() for area in leaf.lesion_sizes[name]]
            for name in class_names
        },
        unit=unit,
        leaves=list(leaves.values()),
        leaf_outline=PackedMask(leaf_mask),
        lesion_outline=PackedMask(lesion_map),
    )


def _compute_areas(leaf_map: Tensor, pixel_area: float) -> dict[int, float]:
    """Return the area of each non-zero value that occurs in `leaf_map`."""
    counts = leaf_map.flatten().bincount().tolist()
    return {number: count * pixel_area for number, count in enumerate(counts) if number and count}
