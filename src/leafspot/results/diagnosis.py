"""The results of a classifier, alone or after leaf extraction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from PIL import Image
from torch import Tensor

from leafspot.errors import LeafspotError
from leafspot.images.drawing import draw_caption, draw_heatmap
from leafspot.results.base import NO_LEAF_MESSAGE, Result, Row
from leafspot.results.segmentation import Segmentation


@dataclass(eq=False, repr=False)
class ClassPrediction:
    """The attributes that `Diagnosis` and `FieldDiagnosis` have in common.

    Attributes:
        probabilities: The probability of each class by name, calibrated on validation data.
        unsure: Whether the highest probability is so low that a person should check the photo.
        embedding: The (D,) input of the classifier's head. Similar photos have close embeddings.

    Examples:
        >>> leafspot.ClassPrediction({"blight": 0.1, "rust": 0.9}, unsure=False).name
        'rust'
    """

    probabilities: dict[str, float] = field(default_factory=dict)
    unsure: bool = True
    embedding: Tensor | None = None

    @property
    def name(self) -> str | None:
        """The most probable class, or None if nothing was classified."""
        return max(self.probabilities, key=self.probabilities.__getitem__, default=None)

    @property
    def _top_probability(self) -> float:
        return max(self.probabilities.values(), default=math.nan)

    def _draw_caption(self, image: Image.Image) -> Image.Image:
        caption = f"{self.name} {self._top_probability:.0%}" + ", unsure" * self.unsure
        return draw_caption(image, caption) if self.name else image

    def _make_class_columns(self, class_names: Sequence[str]) -> Row:
        return {
            "name": self.name,
            "probability": self._top_probability,
            "unsure": self.unsure,
            **{f"probability {n}": self.probabilities.get(n, math.nan) for n in class_names},
        }


@dataclass(eq=False, repr=False)
class Diagnosis(ClassPrediction, Result):
    """The disease in one photo, with the attributes of `ClassPrediction` and `Result`.

    `plot` overlays the heat map, and writes the class and its probability.

    Attributes:
        explain: Computes `heatmap` from a photo and a class name. Exported models have none.

    Examples:
        >>> (diagnosis,) = classifier.predict(photos[0])
        >>> diagnosis.name in classifier.class_names, diagnosis.heatmap().ndim
        (True, 2)
    """

    explain: Callable[..., Tensor] | None = None

    def heatmap(self, name: str | None = None) -> Tensor:
        """Compute the Grad-CAM map of a class, with the model's current weights.

        Args:
            name: The class; by default the most probable one.

        Returns:
            Float (h, w) in [0, 1]: a coarse grid that spans the whole photo.

        Raises:
            LeafspotError: If the diagnosis was not made by a torch model.
        """
        if self.explain is None:
            raise LeafspotError("A heat map needs the torch model that made this diagnosis.")
        return self.explain(self.photo, name or self.name)

    def rows(self) -> list[Row]:
        """Return one row, with the probability of each class."""
        return [self._make_class_columns(self.class_names)]

    def _draw(self, image: Image.Image) -> Image.Image:
        return self._draw_caption(draw_heatmap(image, self.heatmap()) if self.explain else image)

    def __repr__(self) -> str:
        summary = f"name={self.name!r}, probability={self._top_probability:.2f}"
        return f"Diagnosis(path={self.path!r}, {summary})"


@dataclass(eq=False, repr=False)
class FieldDiagnosis(ClassPrediction, Segmentation):
    """The most prominent leaf and its disease: a `Segmentation` and a `ClassPrediction`.

    Without a leaf, `name` is None, `probabilities` is empty and `unsure` is True.

    Examples:
        >>> model = leafspot.FieldDiagnoser(None, leafspot.ChanVeseSegmenter(), classifier)
        >>> (result,) = model.predict(torch.ones(3, 32, 32))
        >>> result.leaf_found, result.name
        (False, None)
    """

    def rows(self) -> list[Row]:
        """Return one row, with the leaf's box and the probability of each class."""
        return [super().rows()[0] | self._make_class_columns(self.class_names)]

    def _draw(self, image: Image.Image) -> Image.Image:
        return self._draw_caption(super()._draw(image))

    def __repr__(self) -> str:
        summary = f"name={self.name!r}" if self.leaf_found else NO_LEAF_MESSAGE
        return f"FieldDiagnosis(path={self.path!r}, {summary})"
