"""The base class of all results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from leafspot.images.decoding import Photo
from leafspot.images.drawing import load_thumbnail

type Row = dict[str, Any]

BOX_COLUMNS = ("x1", "y1", "x2", "y2")
NO_LEAF_MESSAGE = "no leaf found"


@dataclass(eq=False)  # not frozen, which `Trainer.predict` rejects
class Result:
    """A model's result for one photo. It holds no pixels of a file, so long runs stay small.

    Attributes:
        photo: The path, or the image, array or tensor, that was passed to `predict`.
        size: The (width, height) of the EXIF-transposed, full-size photo.
        class_names: The model's classes, which labels index.
        source_index: The photo's index among all inputs of `predict`, unreadable ones included.

    Examples:
        >>> (result,) = detector.predict(photos[0])
        >>> isinstance(result, leafspot.Result), result.path.name == photos[0].name
        (True, True)
        >>> max(result.plot(long_side=32).size)
        32
    """

    photo: Photo = field(repr=False)
    size: tuple[int, int]
    class_names: Sequence[str] = field(repr=False)
    source_index: int | None = field(default=None, repr=False, kw_only=True)

    @property
    def path(self) -> Path | None:
        """The photo's file, or None if it came from memory."""
        return self.photo if isinstance(self.photo, Path) else None

    def plot(self, long_side: int = 1280) -> Image.Image:
        """Draw the result on its photo.

        Args:
            long_side: The maximum width and height in pixels. A smaller photo is not enlarged.

        Returns:
            An RGB image.

        Raises:
            DataError: If the photo's file can no longer be read.
        """
        return self._draw(load_thumbnail(self.photo, long_side))

    def rows(self) -> list[Row]:
        """Return the result as rows of a table: at least one, so that no photo is omitted."""
        raise NotImplementedError

    def _draw(self, image: Image.Image) -> Image.Image:
        """Return `image`, the resized photo, with the result drawn on it."""
        raise NotImplementedError

    def _repr_png_(self) -> bytes | None:
        return self.plot(640)._repr_png_()


def make_box_columns(box: Tensor | None) -> Row:
    """Return the coordinates of `box` by column name, or NaN for each if it is None."""
    return dict(zip(BOX_COLUMNS, [math.nan] * 4 if box is None else box.tolist(), strict=True))
