"""The result of a detector."""

import math
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from leafspot.images.drawing import draw_boxes
from leafspot.results.base import Result, Row, make_box_columns


@dataclass(eq=False, repr=False)
class Detections(Result):
    """The N lesions detected in one photo, in descending order of score. `len` gives N.

    `plot` draws the boxes, and a legend with the count of each class.

    Attributes:
        boxes: Float (N, 4), `xyxy` in pixels of the full-size photo.
        scores: Float (N,), in [0, 1].
        labels: Integer (N,), indices into `class_names`.

    Examples:
        >>> (detections,) = detector.predict(photos[0])
        >>> detections.boxes.shape == (len(detections), 4)
        True
        >>> list(detections.counts()) == detector.class_names
        True
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.class_names[label] for label in self.labels.tolist()]

    def counts(self) -> dict[str, int]:
        """Return the number of lesions by class name, zeros included."""
        counts = self.labels.bincount(minlength=len(self.class_names))
        return dict(zip(self.class_names, counts.tolist(), strict=True))

    def rows(self) -> list[Row]:
        """Return a row for each lesion, or one whose `name` is None if there are no lesions."""
        return [
            {"name": name, "score": score} | make_box_columns(box)
            for name, score, box in zip(self.names, self.scores.tolist(), self.boxes, strict=True)
        ] or [{"name": None, "score": math.nan} | make_box_columns(None)]

    def _draw(self, image: Image.Image) -> Image.Image:
        return draw_boxes(image, self.size, self.boxes, self.labels, self.class_names)

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        return f"Detections(path={self.path!r}, counts={self.counts()})"
