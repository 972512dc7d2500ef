"""Agreement of predicted masks and severity percentages with the ground truth."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from leafspot.metrics.base import SampleMetric


def compute_mask_iou(predicted: Tensor, target: Tensor) -> float:
    """Return the IoU of two bool masks; 1 if both are empty."""
    union = int((predicted | target).count_nonzero())
    return int((predicted & target).count_nonzero()) / union if union else 1.0


def compute_area_percent(lesion_mask: Tensor, leaf_mask: Tensor) -> float:
    """Return the lesion area as a percentage of the leaf area; NaN if `leaf_mask` is empty."""
    return 100 * int(lesion_mask.count_nonzero()) / (int(leaf_mask.count_nonzero()) or math.nan)


def compute_agreement(
    y_pred: np.ndarray, y_true: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    """Return Lin's concordance (Biometrics, 1989), and the mean absolute and mean signed errors.

    A pair with a NaN is excluded. `missed` counts the true values whose prediction is NaN.
    """
    weights = np.ones(len(y_true)) if weights is None else weights
    missed_count = int(weights @ (np.isnan(y_pred) & ~np.isnan(y_true)))
    is_measured = ~np.isnan(y_pred - y_true)
    y_pred, y_true, counts = y_pred[is_measured], y_true[is_measured], weights[is_measured]

    def compute_mean(values: np.ndarray) -> float:
        return float(values @ counts) / (float(counts.sum()) or math.nan)

    bias = compute_mean(y_pred - y_true)
    centred_pred, centred_true = y_pred - compute_mean(y_pred), y_true - compute_mean(y_true)
    denominator = compute_mean(centred_pred**2 + centred_true**2) + bias**2
    return {
        "concordance": 2 * compute_mean(centred_pred * centred_true) / (denominator or math.nan),
        "mean_error": compute_mean(np.abs(y_pred - y_true)),
        "bias": bias,
        "missed": missed_count,
    }


class MaskIoU(SampleMetric):
    """The mean over images of the masks' IoU. `compute` returns `iou`; NaN without images."""

    def update(self, preds: Sequence[Tensor], target: Sequence[Tensor]) -> None:
        """Add an (H, W) mask of each image to each. Positive values are foreground."""
        pairs = zip(preds, target, strict=True)
        self._append_values([compute_mask_iou(a > 0, b.to(a.device) > 0) for a, b in pairs])

    def compute(self) -> dict[str, Tensor]:
        ious = self._get_values()
        return self._convert_to_tensors({"iou": ious.sum() / (len(ious) or math.nan)})


class SeverityAgreement(SampleMetric):
    """`compute` returns `concordance`, `mean_error`, `bias` and `missed`."""

    def update(self, preds: Sequence[float] | Tensor, target: Sequence[float] | Tensor) -> None:
        """Add the predicted and the true percentage of each image; NaN where it has no leaf."""
        self._append_values([(float(a), float(b)) for a, b in zip(preds, target, strict=True)])

    def compute(self) -> dict[str, Tensor]:
        return self._convert_to_tensors(compute_agreement(*self._get_values().reshape(-1, 2).T))
