"""The metrics on ground-truth masks: of leaf segmentation, and of severity."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

from leafspot.evaluation import plots
from leafspot.evaluation.evaluators.base import (
    THUMBNAIL_SIZE,
    EvaluatedSample,
    EvaluationContext,
    Evaluator,
    Plots,
)
from leafspot.images.conversion import fit_size
from leafspot.images.drawing import draw_contours
from leafspot.images.packed_mask import PackedMask
from leafspot.metrics.agreement import compute_agreement, compute_area_percent, compute_mask_iou
from leafspot.ops.boxes import compute_iou
from leafspot.ops.crops import compute_mask_box
from leafspot.structures import Sample, Task

type MaskStatistics = tuple[dict[str, float], PackedMask]

_SEVERITY_RANGES = {"concordance": (-1, 1), "mean_error": (0, 100), "bias": (-100, 100)}
_PINK = 3  # a region value of `draw_contours`


class SegmentationEvaluator(Evaluator):
    """For a segmenter, a locator, or both. A missed leaf has an IoU of 0.

    A sample's statistics are its values by name, and a thumbnail of its ground-truth mask.
    """

    ground_truth = "masks"
    main: ClassVar[Sequence[str]] = ("iou", "box_iou")
    legend = "The true outline is pink."

    def __init__(self, samples: Sequence[EvaluatedSample], class_names: Sequence[str]) -> None:
        super().__init__(samples, class_names)
        rows, self.gt_masks = zip(*(sample.statistics for sample in samples), strict=True)
        self.columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}

    @staticmethod
    def compute_statistics(
        result: Any, sample: Sample, context: EvaluationContext
    ) -> MaskStatistics:
        gt_mask, _ = context.data.masks_of(sample)
        if context.task is Task.LEAF_DETECTION:
            box, values = next(iter(result.boxes), None), {}
        else:
            box, values = result.box, {"iou": compute_mask_iou(result.mask, gt_mask)}
        gt_box = compute_mask_box(gt_mask)
        box_iou = box is gt_box if box is None or gt_box is None else compute_iou(box, gt_box)
        return values | {"box_iou": float(box_iou)}, _make_mask_thumbnail(gt_mask, sample)

    def compute_summary_metrics(self, weights: np.ndarray) -> dict[str, float]:
        return {name: float(np.average(v, weights=weights)) for name, v in self.columns.items()}

    def compute_error_scores(self) -> np.ndarray:
        return 1 - self.columns.get("iou", self.columns["box_iou"])

    def draw_error(self, index: int) -> tuple[Image.Image, str]:
        image = self.samples[index].result.plot(THUMBNAIL_SIZE)
        regions = self.gt_masks[index].unpack(image.size).to(torch.uint8) * _PINK
        return draw_contours(image, regions), self._make_caption(index)

    def _make_caption(self, index: int) -> str:
        return f"IoU {1 - self.compute_error_scores()[index]:.2f}"


class SeverityEvaluator(SegmentationEvaluator):
    """Errors are in percentage points of leaf area. A missed leaf is counted, and not scored."""

    main = ("concordance", "mean_error", "leaf_recall")

    def __init__(self, samples: Sequence[EvaluatedSample], class_names: Sequence[str]) -> None:
        super().__init__(samples, class_names)
        self.y_pred, self.y_true = self.columns["y_pred"], self.columns["y_true"]
        self.is_measured = ~np.isnan(self.y_pred - self.y_true)

    @staticmethod
    def compute_statistics(
        result: Any, sample: Sample, context: EvaluationContext
    ) -> MaskStatistics:
        leaf_mask, lesion_mask = context.data.masks_of(sample)
        lacks_masks = result.leaf_area > 0 and not result.leaves  # another library's percentage
        return {
            "y_pred": result.percent,
            "y_true": compute_area_percent(lesion_mask, leaf_mask),
            "leaf_iou": math.nan if lacks_masks else compute_mask_iou(result.leaf_mask, leaf_mask),
        }, _make_mask_thumbnail(lesion_mask, sample)

    def compute_summary_metrics(self, weights: np.ndarray) -> dict[str, float]:
        metrics = {
            prefix + name: value
            for prefix, subset in (("", weights), ("diseased_", weights * (self.y_true > 0)))
            for name, value in compute_agreement(self.y_pred, self.y_true, subset).items()
            if name != "missed"
        }
        # Missing the difficult leaves improves the other metrics, so comparisons show this too.
        leaf_count = float(weights @ ~np.isnan(self.y_true)) or math.nan
        return metrics | {"leaf_recall": float(weights @ self.is_measured) / leaf_count}

    def get_range(self, name: str) -> tuple[float, float]:
        return _SEVERITY_RANGES.get(name.removeprefix("diseased_"), (0, 1))

    def get_support(self, name: str) -> np.ndarray:
        if name == "leaf_recall":
            return ~np.isnan(self.y_true)
        return self.is_measured & (self.y_true > 0 if name.startswith("diseased_") else True)

    def compute_secondary_metrics(self) -> dict[str, float]:
        healthy_errors = self.y_pred[self.is_measured & (self.y_true == 0)]
        return {
            "diseased": int((self.y_true > 0).sum()),
            "missed": compute_agreement(self.y_pred, self.y_true)["missed"],
            "healthy_mean_error": float(healthy_errors.mean()) if len(healthy_errors) else math.nan,
            "leaf_iou": float(self.columns["leaf_iou"].mean()),
            "no_leaf": int(np.isnan(self.y_pred).sum()),
        }

    def compute_error_scores(self) -> np.ndarray:
        is_presence_wrong = np.isnan(self.y_pred) != np.isnan(self.y_true)
        return np.where(self.is_measured, abs(self.y_pred - self.y_true), 100 * is_presence_wrong)

    def _make_caption(self, index: int) -> str:
        y_true, y_pred = self.y_true[index], self.y_pred[index]
        label = "No leaf" if math.isnan(y_true) else f"{y_true:.1f}%"
        return f"{label}, missed" if math.isnan(y_pred) else f"{label}, measured as {y_pred:.1f}%"

    def get_plots(self) -> Plots:
        pairs = self.y_pred[self.is_measured], self.y_true[self.is_measured]
        functions: Plots = {
            "agreement": partial(plots.plot_agreement, *pairs),
            "bland_altman": partial(plots.plot_bland_altman, *pairs),
        }
        return functions if self.is_measured.any() else {}


def _make_mask_thumbnail(mask: torch.Tensor, sample: Sample) -> PackedMask:
    return PackedMask(PackedMask(mask).unpack(fit_size(sample.size, THUMBNAIL_SIZE, enlarge=False)))
