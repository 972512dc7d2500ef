"""The percentage of a leaf's area that is diseased."""

from collections.abc import Iterable
from typing import Any

from leafspot._utils.text import is_healthy_class, map_class_names
from leafspot.errors import LeafspotError
from leafspot.inference.leaf_predictors import SeverityPredictor
from leafspot.inference.stages import Detector, Locator, Segmenter
from leafspot.metrics.agreement import SeverityAgreement, compute_area_percent
from leafspot.models.pipelines.base import Pipeline
from leafspot.models.segmentation.chan_vese import ChanVeseSegmenter
from leafspot.phenotyping.measurement import MAX_LABEL
from leafspot.results import Severity
from leafspot.structures import Task


class SeverityEstimator(Pipeline[Severity]):
    """Segments each detected lesion inside its box, and relates its area to the leaf's.

    It needs no training and no mask labels of its own.

    Args:
        detector: A trained lesion detector, an exported one, or any other `Detector`.
        segmenter: Gives the leaf's mask: any `Segmenter`, by default a `ChanVeseSegmenter`.
        locator: A trained `LeafLocator` or any other `Locator`, for field photos and to measure
            several leaves separately. Without one, all leaf area in a photo is measured together.
        pixels_per_mm: The scale of the full-size photos, for areas in mm².
        ignore: Classes of the detector that are no disease; by default those whose name means a
            healthy leaf, and those whose training boxes are whole leaves.

    Raises:
        TypeError: `detector` is not a detector.
        LeafspotError: No class remains after `ignore`, or more than 255.

    Examples:
        >>> (result,) = leafspot.SeverityEstimator(detector, pixels_per_mm=10).predict(photos[0])
        >>> result.unit, 0 <= result.percent <= 100
        ('mm2', True)
    """

    task, predictor_class = Task.SEVERITY, SeverityPredictor
    stage_names = ("detector", "segmenter", "locator")

    def __init__(
        self,
        detector: Detector,
        *,
        segmenter: Segmenter | None = None,
        locator: Locator | None = None,
        pixels_per_mm: float | None = None,
        ignore: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if not hasattr(detector, "predict") or getattr(detector, "task", "") == Task.CLASSIFICATION:
            raise TypeError(
                "detector must be a detector, such as load_model(path) returns, "
                f"not a {type(detector).__name__}."
            )
        self.detector, self.locator = detector, locator
        self.segmenter = ChanVeseSegmenter() if segmenter is None else segmenter
        self.pixels_per_mm = pixels_per_mm
        self.ignore = None if ignore is None else _list_names(ignore)
        if "ignore" in self._arguments:
            self._arguments["ignore"] = self.ignore
        if not 0 < len(self.class_names) <= MAX_LABEL:
            raise LeafspotError(
                f"The detector must have 1 to {MAX_LABEL} classes of lesions, but has "
                f"{len(self.class_names)} among {detector.class_names}. Healthy classes, and those "
                "whose training boxes are whole leaves, are no lesions unless you pass ignore=[]."
            )

    @property
    def class_names(self) -> list[str]:  # type: ignore[override]
        names = self.detector.class_names
        if self.ignore is None:
            ignored_labels = [label for label, name in enumerate(names) if is_healthy_class(name)]
            ignored_labels += getattr(self.detector, "whole_leaf_labels", ())
        else:
            message = "ignore names classes that the detector lacks"
            ignored_labels = map_class_names(_list_names(self.ignore), names, message)
        return [name for label, name in enumerate(names) if label not in ignored_labels]

    def make_metric(self) -> SeverityAgreement:
        return SeverityAgreement()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        """Targets are dicts with the leaf's `mask` and a mask of its `lesions`."""
        predicted = [result.percent for result in self.predict(batch[0])]
        expected = [compute_area_percent(target["lesions"], target["mask"]) for target in batch[1]]
        self.update_metric(predicted, expected)

    def on_test_epoch_end(self) -> None:
        self.log_metrics(self.pop_metric().compute(), "test", "concordance")


def _list_names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))
