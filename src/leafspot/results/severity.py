"""The result of severity measurement."""

import math
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from leafspot.images import drawing
from leafspot.images.packed_mask import PackedMask
from leafspot.results.base import BOX_COLUMNS, NO_LEAF_MESSAGE, Result, Row, make_box_columns


@dataclass(eq=False, repr=False)
class DiseasedArea:
    """The measurements that `LeafSeverity` and `Severity` have in common.

    Attributes:
        leaf_area: The area of leaf, lesions included.
        lesion_sizes: The area of each lesion, by class name. No pixel belongs to two lesions.
        unit: Of all areas: `"mm2"` if there is a scale, else `"px"` of the full-size photo.

    Examples:
        >>> area = leafspot.DiseasedArea(200.0, {"blight": [], "rust": [4.0, 6.0]}, "mm2")
        >>> area.percent, area.counts()
        (5.0, {'blight': 0, 'rust': 2})
    """

    leaf_area: float
    lesion_sizes: dict[str, list[float]]
    unit: str

    @property
    def percent(self) -> float:
        """The area of all lesions as a percentage of `leaf_area`, or NaN without a leaf."""
        return sum(self.percent_by_class.values()) if self.leaf_area else math.nan

    @property
    def percent_by_class(self) -> dict[str, float]:
        """`percent` for each class name."""
        leaf_area = self.leaf_area or math.nan
        return {name: 100 * sum(sizes) / leaf_area for name, sizes in self.lesion_sizes.items()}

    def counts(self) -> dict[str, int]:
        """Return the number of lesions by class name, zeros included."""
        return {name: len(sizes) for name, sizes in self.lesion_sizes.items()}

    def _make_area_columns(self) -> Row:
        sizes = [size for sizes in self.lesion_sizes.values() for size in sizes]
        return {
            "percent": self.percent,
            "lesions": len(sizes),
            f"leaf_area_{self.unit}": self.leaf_area,
            f"mean_lesion_{self.unit}": sum(sizes) / len(sizes) if sizes else math.nan,
            **{f"percent {name}": value for name, value in self.percent_by_class.items()},
            **{f"lesions {name}": count for name, count in self.counts().items()},
        }


@dataclass(eq=False, repr=False)
class LeafSeverity(DiseasedArea):
    """The `DiseasedArea` of one leaf.

    Attributes:
        box: Float (4,), `xyxy` in pixels of the full-size photo.

    Examples:
        >>> leafspot.LeafSeverity(200.0, {"rust": [3.0]}, "px", torch.tensor([0.0, 0, 20, 10]))
        LeafSeverity(percent=1.50, counts={'rust': 1})
    """

    box: Tensor

    def __repr__(self) -> str:
        return f"LeafSeverity(percent={self.percent:.2f}, counts={self.counts()})"


@dataclass(eq=False, repr=False)
class Severity(DiseasedArea, Result):
    """The `DiseasedArea` of all the leaves in one photo together.

    `plot` dims the background, and draws the contour of each lesion.

    Attributes:
        leaves: The measurements of each leaf.
        leaf_outline: `leaf_mask`, compressed, at the resolution of measurement.
        lesion_outline: `lesion_labels` plus 1, compressed likewise.

    Examples:
        >>> (severity,) = leafspot.SeverityEstimator(detector, pixels_per_mm=4).predict(photos[0])
        >>> severity.unit, severity.lesion_mask.shape == severity.size[::-1]
        ('mm2', True)
    """

    leaves: list[LeafSeverity]
    leaf_outline: PackedMask
    lesion_outline: PackedMask

    @property
    def leaf_found(self) -> bool:
        """Whether the photo has a leaf."""
        return bool(self.leaves)

    @property
    def leaf_mask(self) -> Tensor:
        """Bool (H, W): all leaves, lesions included."""
        return self.leaf_outline.unpack(self.size)

    @property
    def lesion_mask(self) -> Tensor:
        """Bool (H, W): the lesions of all classes."""
        return self.lesion_labels >= 0

    @property
    def lesion_labels(self) -> Tensor:
        """Integer (H, W): each pixel's index into `class_names`, or -1 outside lesions."""
        return (self.lesion_outline.unpack(self.size).short() - 1).where(self.leaf_mask, -1)

    def rows(self) -> list[Row]:
        """Return a row for each leaf, numbered from 1, or a row of NaN for leaf 0 without any."""
        return [
            {"leaf": number} | leaf._make_area_columns() | make_box_columns(leaf.box)
            for number, leaf in enumerate(self.leaves, 1)
        ] or [{"leaf": 0} | dict.fromkeys([*self._make_area_columns(), *BOX_COLUMNS], math.nan)]

    def _draw(self, image: Image.Image) -> Image.Image:
        if not self.leaves:
            return drawing.draw_caption(image, NO_LEAF_MESSAGE)
        image = drawing.dim_background(image, self.leaf_outline.unpack(image.size))
        image = drawing.draw_contours(image, self.lesion_outline.unpack(image.size))
        legend = [
            (f"{name}: {percent:.1f}%", drawing.get_label_colour(label))
            for label, (name, percent) in enumerate(self.percent_by_class.items())
            if percent
        ]
        return drawing.draw_legend(image, legend or [("no lesions", "white")])

    def __repr__(self) -> str:
        summary = f"percent={self.percent:.2f}, counts={self.counts()}"
        return f"Severity(path={self.path!r}, {summary if self.leaves else NO_LEAF_MESSAGE})"
