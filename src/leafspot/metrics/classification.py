"""Classification metrics and calibration. Confusion matrices have the true classes in rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leafspot.metrics.base import SampleMetric

NO_PREDICTION = -1  # the predicted label of an image in which no leaf was detected


def compute_confusion_matrix(
    y_pred: np.ndarray, y_true: np.ndarray, class_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return (K, K + 1) sums of `weights`. The last column is `NO_PREDICTION`, always an error."""
    column_count = class_count + 1
    cell_indices = y_true * column_count + y_pred % column_count
    return np.bincount(cell_indices, weights, class_count * column_count).reshape(-1, column_count)


def compute_precision_recall_f1(
    true_positives: np.ndarray, predicted_counts: np.ndarray, true_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the three metrics elementwise; NaN where the denominator is 0."""
    with np.errstate(invalid="ignore"):
        return {
            "precision": true_positives / predicted_counts,
            "recall": true_positives / true_counts,
            "f1": 2 * true_positives / (true_counts + predicted_counts),
        }


def compute_per_class_metrics(confusion: np.ndarray) -> dict[str, np.ndarray]:
    predicted_counts = confusion.sum(0)[:-1]
    return compute_precision_recall_f1(confusion.diagonal(), predicted_counts, confusion.sum(1))


def compute_summary_metrics(confusion: np.ndarray) -> dict[str, float]:
    """Return accuracy, and `balanced_accuracy` and `f1` as means over the classes with samples."""
    per_class, has_samples = compute_per_class_metrics(confusion), confusion.sum(1) > 0
    return {
        "accuracy": float(confusion.trace() / confusion.sum()),
        "balanced_accuracy": float(per_class["recall"][has_samples].mean()),
        "f1": float(per_class["f1"][has_samples].mean()),
    }


def compute_precision_recall_curve(
    scores: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one-vs-rest recall and precision at each distinct score, in descending order."""
    order = np.argsort(-scores, kind="stable")
    last_indices = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    true_positives = is_positive[order].cumsum()[last_indices]
    return true_positives / true_positives[-1], true_positives / (last_indices + 1)


def compute_average_precision(recall: np.ndarray, precision: np.ndarray) -> float:
    return float(np.diff(recall, prepend=0) @ precision)


def fit_temperature(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the divisor of (N, K) logits that minimises class-balanced log loss, and that loss.

    This is temperature scaling (Guo et al., ICML 2017), regularised for small validation sets.
    N correct predictions estimate an accuracy of (N + 1) / (N + 2), not of 1. As in Platt scaling
    the targets are smoothed to that, or an error-free validation set would give probabilities of 1.
    """
    sample_count, class_count = logits.shape
    smoothing = 1 / (sample_count + 2)
    is_true_class = labels[:, None] == torch.arange(class_count)
    targets = torch.where(is_true_class, 1 - smoothing, smoothing / max(class_count - 1, 1))
    weights = 1 / labels.bincount()[labels]
    temperatures = torch.logspace(-1, 1.5, 126)
    losses = torch.stack(
        [-(targets * (logits / t).log_softmax(1)).sum(1) @ weights for t in temperatures]
    )
    return float(temperatures[losses.argmin()]), float(losses.min() / weights.sum())


class ClassificationMetrics(SampleMetric):
    """`compute` returns `accuracy`, `balanced_accuracy`, `f1`, `temperature` and `calibrated_loss`.

    The last two are those of `fit_temperature`. All are NaN without samples.

    Attributes:
        image_count: The number of samples in the last `compute`, over all ranks.
    """

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes, self.image_count = num_classes, 0

    def update(self, logits: Tensor, predictions: Tensor, labels: Tensor) -> None:
        """Add logits (B, K), predicted labels (B,), which may be `NO_PREDICTION`, and labels."""
        logits = logits.float().reshape(len(labels), self.num_classes)
        self._append_values(torch.column_stack([predictions.cpu(), labels.cpu(), logits.cpu()]))

    def compute(self) -> dict[str, Tensor]:
        rows = self._get_values().reshape(-1, 2 + self.num_classes)
        (y_pred, y_true), self.image_count = rows[:, :2].astype(int).T, len(rows)
        if not self.image_count:
            names = ("accuracy", "balanced_accuracy", "f1", "temperature", "calibrated_loss")
            return self._convert_to_tensors(dict.fromkeys(names, np.nan))
        confusion = compute_confusion_matrix(y_pred, y_true, self.num_classes)
        temperature, loss = fit_temperature(torch.tensor(rows[:, 2:]).float(), torch.tensor(y_true))
        metrics = {"temperature": temperature, "calibrated_loss": loss}
        return self._convert_to_tensors(compute_summary_metrics(confusion) | metrics)
