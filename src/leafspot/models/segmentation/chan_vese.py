"""Leaf segmentation without training."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from leafspot.errors import LeafspotError
from leafspot.images.conversion import Size, get_image_size, to_tensor
from leafspot.images.decoding import load_pixels, open_photo
from leafspot.images.packed_mask import PackedMask
from leafspot.images.sources import Source, list_photos
from leafspot.inference.leaf_predictors import MaskPredictor
from leafspot.inference.stages import segment_each
from leafspot.metrics.agreement import MaskIoU
from leafspot.models.base import BaseModel
from leafspot.ops.boxes import rescale_boxes
from leafspot.ops.chan_vese.leaf_segmentation import (
    segment_leaves_by_colour,
    segment_leaves_by_intensity,
)
from leafspot.ops.checks import check_pixel_range
from leafspot.results import Segmentation
from leafspot.structures import Task

type Box = Tensor | Sequence[float] | None


class ChanVeseSegmenter(BaseModel[Segmentation]):
    """Segments a leaf with its lesions, from a box around it or from the whole photo.

    Args:
        method: `"field"` separates leaf from background by colour, sharpness and edges. `"grey"` is
            the published level set on grey levels from 0 to 255, which the other arguments set.
        mu: The weight of the contour's length.
        nu: The weight of the area inside.
        time_step: Of the level set's evolution.
        iterations: The maximum number of steps; it stops once it has converged.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> (result,) = leafspot.ChanVeseSegmenter().predict(photos[0])
        >>> result.leaf_found, result.mask.dtype
        (True, torch.bool)
    """

    task, predictor_class = Task.LEAF_SEGMENTATION, MaskPredictor

    def __init__(
        self,
        method: Literal["field", "grey"] = "field",
        *,
        mu: float = 1.0,
        nu: float = 0.0,
        time_step: float = 0.1,
        iterations: int = 800,
    ) -> None:
        super().__init__()
        if method not in ("field", "grey"):
            raise ValueError(f'method must be "field" or "grey", not {method!r}.')
        if mu < 0 or time_step <= 0 or iterations < 1:
            raise ValueError(
                f"time_step and iterations must be positive, and mu not negative, "
                f"not {time_step=}, {iterations=}, {mu=}."
            )
        self.class_names, self.method = ["leaf"], method
        self.mu, self.nu, self.time_step, self.iterations = mu, nu, time_step, iterations

    def forward(self, images: Sequence[Tensor], boxes: Sequence[Box] | None = None) -> list[Tensor]:
        """Return a bool (H, W) mask for each (3, H, W) image, from its `xyxy` box or None.

        Args:
            images: A (3, H, W) tensor for each image, uint8 or float in [0, 1].
            boxes: For each image, a box around its leaf, or None for the whole image.
        """
        if not (images := [image.to(self.device) for image in images]):
            return []
        boxes = [None] * len(images) if boxes is None else boxes
        clipped_boxes = list(map(_clip_box, boxes, map(get_image_size, images), strict=True))
        for image in images:
            check_pixel_range(image)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if self.method == "field":
                return segment_leaves_by_colour(images, clipped_boxes)
            return segment_leaves_by_intensity(
                images, clipped_boxes, self.mu, self.nu, self.time_step, self.iterations
            )

    def segment(self, image: Source, box: Box = None) -> Tensor:
        """Segment the leaf in one photo.

        Args:
            image: A path, PIL image, RGB array or tensor.
            box: `xyxy` in the photo's pixels, around the leaf; by default the whole photo.

        Returns:
            A bool (H, W) mask at the photo's full size.

        Raises:
            LeafspotError: `image` is several photos, or `box` lies outside the photo.

        Examples:
            >>> leafspot.ChanVeseSegmenter().segment(photos[0], (4, 4, 60, 60)).dtype
            torch.bool
        """
        if len(photos := list_photos(image)) != 1:
            raise LeafspotError(f"segment takes one photo, not {len(photos)}. Use predict.")
        with open_photo(photos[0]) as decoder:
            size = decoder.size
        box = _clip_box(box, size)
        x1, y1, x2, y2 = box or (0, 0, *size)
        # The box gets the resolution that `predict` gives a whole photo.
        long_side = round(MaskPredictor.max_long_side * max(size) / max(x2 - x1, y2 - y1))
        resized = to_tensor(load_pixels(photos[0], long_side, enlarge=False)[0])
        resized_box = box and rescale_boxes(torch.tensor(box), size, get_image_size(resized))
        (mask,) = self([resized], [resized_box])
        return mask.cpu() if get_image_size(mask) == size else PackedMask(mask).unpack(size)

    def segment_batch(self, images: Sequence[Tensor], boxes: Sequence[Any]) -> list[Tensor]:
        """Segment all images in one call, unless a subclass overrides `segment`.

        Args:
            images: A (3, H, W) tensor for each image, uint8 or float in [0, 1].
            boxes: For each image, an `xyxy` box around its leaf, or None.

        Returns:
            A bool (H, W) mask for each image.
        """
        is_overridden = type(self).segment is not ChanVeseSegmenter.segment
        return segment_each(self, images, boxes) if is_overridden else self(images, boxes)

    def make_metric(self) -> MaskIoU:
        return MaskIoU()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        """Targets are masks, or dicts with a `mask` and, optionally, a `box` to start from."""
        targets = [t if isinstance(t, Mapping) else {"mask": t} for t in batch[1]]
        masks = self(batch[0], [target.get("box") for target in targets])
        self.update_metric(masks, [target["mask"] for target in targets])

    def on_test_epoch_end(self) -> None:
        self.log_metrics(self.pop_metric().compute(), "test", "iou")


def _clip_box(box: Box, size: Size) -> list[float] | None:
    if box is None:
        return None
    if len(values := torch.as_tensor(box).flatten().tolist()) == 4:
        x1, y1, x2, y2 = (
            float(min(max(v, 0), limit)) for v, limit in zip(values, size * 2, strict=True)
        )
        if x1 < x2 and y1 < y2:
            return [x1, y1, x2, y2]
    raise LeafspotError(
        f"box={values} covers nothing of the {size[0]} x {size[1]} photo. "
        "Pass one box as (x1, y1, x2, y2), in pixels."
    )
