"""Labelled objects, and the record of a photo's labels that every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from leafspot.structures.geometry import Box, Geometry

# LabelMe's reserved labels, which converters carry into the other formats.
IGNORE_NAME, BACKGROUND_NAMES = "__ignore__", ("_background_", "__background__")


class Annotation(NamedTuple):
    """One labelled object, or the label of a whole photo.

    Attributes:
        name: The class name.
        box: `(x1, y1, x2, y2)`; empty for the label of a whole photo.
        difficult: Whether the object counts as neither a miss nor a false alarm.
        area: The object's area in pixels, if the label file states it.
        segmentation: A `Polygon` or `RunLengthMask`, if the object has more than a box.

    Examples:
        >>> triangle = leafspot.Polygon([[(10, 10), (50, 10), (10, 30)]])
        >>> leafspot.Annotation("rust", triangle.box, segmentation=triangle).box
        (10.0, 10.0, 50.0, 30.0)
    """

    name: str
    box: Box = ()
    difficult: bool = False
    area: float | None = None
    segmentation: Geometry | None = None


@dataclass
class LabelRecord:
    """A photo's labels as their file states them. The DataModule validates and repairs them.

    Attributes:
        photo_path: The photo.
        label_path: The file that messages about these labels name.
        annotations: The objects; none for a healthy photo.
        split: `"train"`, `"val"` or `"test"`, if the dataset states it.
        declared_size: The photo's (width, height) according to the label file.
        is_relative: Whether boxes and polygons are fractions of the width and height.
        mask: The photo's mask file, in a dataset of those.

    Examples:
        >>> annotations = [leafspot.Annotation("rust", (10, 8, 30, 20))]
        >>> record = leafspot.LabelRecord(photos[0], root / "labels.csv", annotations, "train")
    """

    photo_path: Path
    label_path: Path
    annotations: Sequence[Annotation]
    split: str | None = None
    declared_size: tuple[float, float] | None = None
    is_relative: bool = False
    mask: Path | None = None
