"""Labelled samples, and the description of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from leafspot.errors import DataError
from leafspot.images.conversion import Size
from leafspot.images.fingerprints import Fingerprints
from leafspot.structures.annotations import Annotation
from leafspot.structures.geometry import Geometry, make_rectangle

SPLITS = ("train", "val", "test")


@dataclass(eq=False)
class Sample:
    """A labelled photo. A classifier's sample has one label, and a box only if it is a crop.

    Attributes:
        path: The photo.
        size: Its (width, height), after EXIF transposition. All coordinates refer to that.
        boxes: Float32 (N, 4) `xyxy`.
        labels: Int64 (N,) indices into `class_names`.
        difficult: Bool (N,): objects that count as neither a miss nor a false alarm.
        class_names: The dataset's classes.
        mask: The photo's mask file, in a dataset of those.
        areas: (N,) object areas in pixels, if the label file states any; NaN for the others.
        segmentations: If any object has one, a `Polygon`, a `RunLengthMask` or None for each.

    Examples:
        >>> sample = data.samples("train")[0]
        >>> sample.rasterise_masks((48, 32), by_class=True).shape
        torch.Size([2, 32, 48])
    """

    path: Path
    size: Size
    boxes: Tensor
    labels: Tensor
    difficult: Tensor
    class_names: Sequence[str] = field(repr=False)
    mask: Path | None = None
    areas: Tensor | None = None
    segmentations: Sequence[Geometry | None] | None = field(default=None, repr=False)

    @property
    def names(self) -> list[str]:
        """The class name of each object."""
        return [self.class_names[label] for label in self.labels.tolist()]

    def to_annotations(self) -> list[Annotation]:
        """Return an `Annotation` for each object.

        Raises:
            DataError: The label is that of the whole photo.
        """
        if len(self.boxes) != len(self.labels):
            raise DataError(f"{self.path}: its label has no box, polygon or mask of an object.")
        absent = [None] * len(self.boxes)
        areas = (
            absent if self.areas is None else [a if a > 0 else None for a in self.areas.tolist()]
        )
        columns = self.names, map(tuple, self.boxes.tolist()), self.difficult.tolist(), areas
        return list(map(Annotation, *columns, self.segmentations or absent, strict=True))

    def rasterise_masks(self, size: Size | None = None, *, by_class: bool = False) -> Tensor:
        """Rasterise the objects, difficult ones too. One without a segmentation fills its box.

        Args:
            size: The (width, height) that the whole photo is resized to; by default its full size.
            by_class: Return the union of each class's objects, not a mask for each object.

        Returns:
            Bool (N, height, width), or (len(class_names), height, width) with `by_class`.

        Raises:
            DataError: The label is that of the whole photo.
        """
        width, height = size or self.size
        masks = np.zeros((len(self.class_names if by_class else self.labels), height, width), bool)
        for index, annotation in enumerate(self.to_annotations()):
            geometry = annotation.segmentation or make_rectangle(annotation.box)
            geometry.draw_mask(masks[int(self.labels[index]) if by_class else index], self.size)
        return from_numpy(masks)


class Framing(NamedTuple):
    """The scale that a detector works at.

    Attributes:
        image_size: The longer side that photos are resized to, in pixels.
        window: The largest side of the model's input. Larger images are tiled.

    Examples:
        >>> leafspot.VOCDataModule(root, image_size=128, window=64).framing
        Framing(image_size=128, window=64)
    """

    image_size: int
    window: int


@dataclass(frozen=True)
class DatasetInfo:
    """The description of a dataset that models read from `dataset.info`."""

    class_names: Sequence[str]
    fingerprints: Fingerprints
    framing: Framing | None = None
    is_leaf_extracted: bool = False
    samples: Sequence[Sample] = ()  # the photos that a detector's training views are cropped from
