"""The interfaces of a pipeline's stages, and leaf extraction with them.

A stage is any object with these members: a leafspot model, an exported one, or the user's own.
Stages receive uint8 (H, W, 3) RGB arrays.
"""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from leafspot.images.conversion import Pixels, Size, get_image_size, to_pixels
from leafspot.images.packed_mask import PackedMask
from leafspot.ops.boxes import rescale_boxes
from leafspot.ops.crops import compute_mask_box
from leafspot.structures import Leaf

_SEGMENTATION_BATCH_SIZE = 8


class Locator(Protocol):
    """A stage that finds leaves."""

    def predict(self, images: list[Pixels], /) -> Sequence[Any]:
        """Return an object for each image, with (N, 4) `boxes`, the most prominent leaf first."""


class Detector(Protocol):
    """A stage that finds the lesions of its `class_names`."""

    class_names: list[str]

    def predict(self, images: list[Pixels], /) -> Sequence[Any]:
        """Return an object for each image, with (N, 4) `boxes` and N `names`, the best first."""


class Classifier(Protocol):
    """A stage that assigns one of its `class_names` to an extracted leaf."""

    class_names: list[str]

    def predict(self, images: list[Pixels], /) -> Sequence[Any]:
        """Return an object for each image, with `probabilities`, `unsure` and `embedding`."""


class Segmenter(Protocol):
    """A stage that separates a leaf from the background."""

    def segment(self, image: Pixels, box: Tensor | None, /) -> Any:
        """Return the (H, W) mask of the leaf in the `xyxy` box, or in the image if it is None."""


@runtime_checkable
class BatchSegmenter(Protocol):
    """A `Segmenter` that is faster on several (3, H, W) tensors at once."""

    def segment_batch(
        self, images: Sequence[Tensor], boxes: Sequence[Tensor | None], /
    ) -> list[Tensor]: ...


def run_stage(
    stage: Locator | Detector | Classifier, images: Sequence[Pixels], **options: Any
) -> list[Any]:
    return list(stage.predict(list(images), **options)) if images else []


def segment_each(
    segmenter: Segmenter, images: Sequence[Tensor], boxes: Sequence[Tensor | None]
) -> list[Tensor]:
    """Return the bool masks from one call of `segmenter.segment` for each image."""
    masks = map(segmenter.segment, map(to_pixels, images), boxes, strict=True)
    return [torch.as_tensor(mask).bool() for mask in masks]


def make_leaf(mask: Tensor, size: Size) -> Leaf | None:
    """Return the leaf of a bool `mask` that spans a photo of `size`, or None if it is empty."""
    if (box := compute_mask_box(mask)) is None:
        return None
    return Leaf(rescale_boxes(box.cpu(), get_image_size(mask), size), PackedMask(mask))


def find_leaves(
    locator: Locator | None,
    segmenter: Segmenter | None,
    images: Sequence[Tensor],
    sizes: Sequence[Size],
    max_count: int,
) -> list[list[Leaf]]:
    """Return each image's leaves, the most prominent first, scaled to its entry in `sizes`."""
    regions: list[tuple[int, Tensor | None]] = [(index, None) for index in range(len(images))]
    if locator is not None:
        results = run_stage(locator, list(map(to_pixels, images)))
        boxes = [torch.as_tensor(result.boxes)[:max_count] for result in results]
        regions = [(index, box) for index, image_boxes in enumerate(boxes) for box in image_boxes]
    leaves: list[list[Leaf]] = [[] for _ in images]
    masks = _segment_regions(segmenter, images, regions)
    for (index, box), mask in zip(regions, masks, strict=True):
        size, image_size = sizes[index], get_image_size(images[index])
        box = torch.tensor([0.0, 0, *image_size]) if box is None else box.float()
        if mask is None:
            leaves[index].append(Leaf(rescale_boxes(box, image_size, size), None))
        elif leaf := make_leaf(mask, size):
            leaves[index].append(leaf)
    return leaves


def _segment_regions(
    segmenter: Segmenter | None,
    images: Sequence[Tensor],
    regions: Sequence[tuple[int, Tensor | None]],
) -> Iterator[Tensor | None]:
    for batch in batched(regions, _SEGMENTATION_BATCH_SIZE, strict=False):
        batch_images, boxes = zip(*((images[index], box) for index, box in batch), strict=True)
        if isinstance(segmenter, BatchSegmenter):
            yield from segmenter.segment_batch(batch_images, boxes)
        elif segmenter is None:
            yield from [None] * len(batch)
        else:
            yield from segment_each(segmenter, batch_images, boxes)
