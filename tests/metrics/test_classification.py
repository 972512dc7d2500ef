import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, log_loss

from leafspot.metrics.classification import (
    NO_PREDICTION,
    ClassificationMetrics,
    compute_average_precision,
    compute_confusion_matrix,
    compute_per_class_metrics,
    compute_precision_recall_curve,
    compute_summary_metrics,
    fit_temperature,
)


def test_class_means_exclude_class_without_samples():
    y_pred, y_true = torch.tensor([[0, 0, 0, 1, 1, 2], [0, 0, 0, 0, 1, 1]])
    metrics = ClassificationMetrics(3)(torch.eye(3)[y_pred], y_pred, y_true)
    expected = {"accuracy": 4 / 6, "balanced_accuracy": (3 / 4 + 1 / 2) / 2}
    expected["f1"] = (6 / 7 + 1 / 2) / 2
    assert {name: metrics[name].item() for name in expected} == pytest.approx(expected)


def test_metrics_are_nan_without_samples():
    labels = torch.zeros(0, dtype=torch.long)
    metrics = ClassificationMetrics(3)(torch.zeros(0, 3), labels, labels)
    assert [value.isnan() for value in metrics.values()] == [True] * 5


def test_missing_prediction_counts_as_error():
    y_pred, y_true = np.array([0, NO_PREDICTION, NO_PREDICTION]), np.array([0, 0, 1])
    confusion = compute_confusion_matrix(y_pred, y_true, 2)
    assert confusion.tolist() == [[1, 0, 1], [0, 0, 1]]
    expected = {"accuracy": 1 / 3, "balanced_accuracy": 1 / 4, "f1": 1 / 3}
    assert compute_summary_metrics(confusion) == pytest.approx(expected)
    np.testing.assert_equal(compute_per_class_metrics(confusion)["precision"], [1, np.nan])


def test_average_precision_equals_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    scores, y_true = rng.random(200).round(1), rng.random(200) < 0.3
    actual = compute_average_precision(*compute_precision_recall_curve(scores, y_true))
    assert actual == pytest.approx(average_precision_score(y_true, scores))


def test_temperature_recovers_logit_scale():
    torch.manual_seed(0)
    logits = torch.randn(5000, 3) * 2
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    metrics = ClassificationMetrics(3)(logits * 3, logits.argmax(1), labels)
    assert metrics["temperature"].item() == pytest.approx(3, rel=0.08)
    expected_loss = log_loss(labels, logits.double().softmax(1))
    assert metrics["calibrated_loss"].item() == pytest.approx(expected_loss, abs=0.01)


def test_eight_correct_predictions_calibrate_to_nine_tenths():
    labels = torch.tensor([0, 1] * 4)
    logits = torch.eye(2)[labels] * 5
    temperature, _ = fit_temperature(logits, labels)
    assert (logits / temperature).softmax(1).max() == pytest.approx(0.9, abs=0.01)
