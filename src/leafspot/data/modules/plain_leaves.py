"""Unlabelled photos of leaves on a plain background, as a locator's training data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from leafspot.data.catalog.metadata import read_photos
from leafspot.data.datasets.detection import CollageDataset
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.modules.detection import DetectionDataModule
from leafspot.images.conversion import Pixels, to_float, to_pixels, to_tensor
from leafspot.images.decoding import load_pixels
from leafspot.images.sources import list_photos
from leafspot.ops.chan_vese.leaf_segmentation import (
    keep_largest_component,
    segment_leaves_by_colour,
)
from leafspot.ops.colour import to_opponent_colours
from leafspot.ops.crops import Crop, compute_mask_box
from leafspot.structures import Annotation, DataRequest, LabelRecord

_DECODED_LONG_SIDE = 256
# This fraction of a plain background's pixels is within this distance of its median hue.
_PLAIN_FRACTION, _MAX_HUE_DISTANCE = 0.6, 0.1


class PlainLeavesDataModule(DetectionDataModule):
    """Extracts the leaf of each photo, and pastes it onto clutter for training and validation.

    The samples' boxes are model-labelled, by the segmenter. Photos without a plain background
    are excluded. Label files in `root` are not read.

    Args:
        root: A directory of photos, with one leaf in each.
        backgrounds: Photos of the target field without a prominent leaf, to paste onto as well.
        image_size: The side of a collage, and therefore the locator's scale.
        batch_size: The number of collages in a batch.
        **options: Those of `PhotoDataModule`. Transforms in `augment` are applied to the training
            collages, and `augment=False` yields the photos themselves.

    Examples:
        >>> from PIL import Image
        >>> image = Image.new("RGB", (80, 60), "white")
        >>> image.paste("green", (20, 20, 60, 40))
        >>> image.save("leaf.png")
        >>> leafspot.PlainLeavesDataModule(".", image_size=64).dataset("train")[0][0].shape
        torch.Size([3, 64, 64])
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        backgrounds: str | os.PathLike[str] | Sequence[str] = (),
        image_size: int = 224,
        batch_size: int = 8,
        **options: Any,
    ) -> None:
        self._leaves: dict[Path, Pixels] = {}
        self._backgrounds = list_photos(backgrounds)
        options = {"split": (0.9, 0.1, 0), "batch_size": batch_size, **options}
        super().__init__(root, image_size=image_size, window=image_size, **options)

    def read(self, folder: FileIndex) -> list[LabelRecord]:
        paths = [p for p in folder.photos if not (folder.is_mask(p) or p in folder.labelled_photos)]
        records = []
        for path, (pixels, _) in read_photos(
            lambda path: load_pixels(path, _DECODED_LONG_SIDE), paths, folder.log, "Finding leaves"
        ):
            if extracted := _extract_leaf(pixels):
                self._leaves[path], annotation = extracted
                split = folder.get_split(path)
                records.append(LabelRecord(path, path, [annotation], split, is_relative=True))
            else:
                folder.log.record_exclusion("photos without a leaf on a plain background", path)
        return records

    def _make_dataset(self, split: str, request: DataRequest) -> Any:
        if split == "test" or not self.augment:
            return super()._make_dataset(split, request)
        entries = self._select_entries(split, request)
        return CollageDataset(
            *self._get_dataset_arguments(split, entries, framing=self.framing),
            # A collage already varies the pose and the light.
            None if self.augment is True else self._make_augmenter(split, with_boxes=True),
            [self._leaves[entry.path] for entry in entries],
            self._backgrounds,
            split,
        )

    def _describe_missing_labels(self, files: FileIndex) -> str:
        return f"{self.root}: there is no photo of a leaf on a plain background here."


def _extract_leaf(pixels: Pixels) -> tuple[Pixels, Annotation] | None:
    """Return the leaf as RGBA and its box in relative coordinates, if the background is plain."""
    image = to_tensor(pixels)
    (foreground,) = segment_leaves_by_colour([image], [None])
    mask = keep_largest_component(foreground)
    box, hues = compute_mask_box(mask), to_opponent_colours(to_float(image))[1:, ~foreground]
    if box is None or hues.shape[1] < 0.05 * mask.numel():
        return None
    distances = (hues - hues.median(1, keepdim=True).values).norm(dim=0)
    if distances.quantile(_PLAIN_FRACTION) > _MAX_HUE_DISTANCE:
        return None
    rgba = Crop.from_box(box.tolist(), mask.shape).extract(
        torch.cat([image, mask[None].byte() * 255])
    )
    relative_box = box / torch.tensor(mask.shape[::-1] * 2)
    return to_pixels(rgba).copy(), Annotation("leaf", tuple(relative_box.tolist()))
