import numpy as np
import pytest
import torch

from leafspot.metrics.agreement import MaskIoU, SeverityAgreement, compute_agreement

# Of [1, 3, 5] and [1, 2, 3]: means 3 and 2, variances 8/3 and 2/3, covariance 4/3.
EXPECTED_AGREEMENT = {"concordance": 8 / 13, "mean_error": 1, "bias": 1, "missed": 0}


def test_severity_agreement_matches_manual_calculation():
    metric = SeverityAgreement()
    metric.update([1.0, 3], [1.0, 2])
    metric.update(torch.tensor([5.0]), torch.tensor([3.0]))
    actual = {name: value.item() for name, value in metric.compute().items()}
    assert actual == pytest.approx(EXPECTED_AGREEMENT)


def test_nan_predictions_are_counted_as_missed_and_not_scored():
    y_pred, y_true = np.array([[1, 3, 5, np.nan, np.nan, 7], [1, 2, 3, 40, np.nan, np.nan]])
    assert compute_agreement(y_pred, y_true) == pytest.approx(EXPECTED_AGREEMENT | {"missed": 1})
    expected = dict.fromkeys(EXPECTED_AGREEMENT, np.nan) | {"missed": 1}
    assert compute_agreement(y_pred[3:], y_true[3:]) == pytest.approx(expected, nan_ok=True)


def test_weights_repeat_samples():
    y_pred, y_true, counts = np.array([1.0, 3, 5]), np.array([2.0, 2, 9]), np.array([2, 0, 3])
    assert compute_agreement(y_pred, y_true, counts) == pytest.approx(
        compute_agreement(y_pred.repeat(counts), y_true.repeat(counts))
    )


def test_mask_iou_is_mean_over_images():
    preds = [torch.tensor([[True, True, False]]), torch.zeros(2, 2, dtype=torch.bool)]
    targets = [torch.tensor([[0, 255, 255]]), torch.zeros(2, 2)]
    assert MaskIoU()(preds, targets)["iou"].item() == pytest.approx((1 / 3 + 1) / 2)
    assert MaskIoU()([], [])["iou"].isnan()
