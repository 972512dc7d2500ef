"""Confidence intervals by resampling groups of photos with replacement."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leafspot.evaluation.evaluators.base import Evaluator

RESAMPLE_COUNT = 1000
MIN_GROUP_COUNT = 5  # a metric with fewer groups in its support is not reported
_TAIL_PROBABILITY = 0.025


class Interval(NamedTuple):
    """A 95% confidence interval. Both bounds are NaN where it cannot be estimated.

    Examples:
        >>> interval = leafspot.Interval(0.6, 0.9)
        >>> interval.low, interval == (0.6, 0.9)
        (0.6, True)
    """

    low: float
    high: float


def resample_metrics(evaluator: Evaluator, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Return each summary metric in every resample. Equal `groups` give paired resamples."""
    _, group_indices = np.unique(groups, return_inverse=True)
    rng, group_count, rows = np.random.default_rng(0), group_indices.max() + 1, []
    for _ in range(RESAMPLE_COUNT):
        weights = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
        rows.append(evaluator.compute_summary_metrics(weights[group_indices].astype(float)))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def has_enough_groups(name: str, *evaluators: Evaluator) -> bool:
    return all(evaluator.count_groups(name)[0] >= MIN_GROUP_COUNT for evaluator in evaluators)


def describe_withheld_metrics(names: Sequence[str]) -> str:
    return (
        f"Not reported, as fewer than {MIN_GROUP_COUNT} independent groups of photos support them: "
        f"{', '.join(names)}. Use cross_validate, which scores every photo, or label more photos."
    )


def compute_interval(
    evaluator: Evaluator,
    name: str,
    value: float,
    resamples: np.ndarray,
    *,
    is_difference: bool = False,
) -> Interval:
    """Return the 95% interval of the metric `name`, or of a difference of two, within its range.

    No resample contains an outcome that the sample lacks, so a perfect score would have no width.
    The percentile interval of a score is therefore extended to the value that it would have if
    the largest plausible unobserved fraction of groups all scored worst, or all best.
    """
    if math.isnan(value) or np.isnan(resamples).all():
        return Interval(math.nan, math.nan)
    minimum, maximum = evaluator.get_range(name)
    low, high = np.nanquantile(resamples, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]).tolist()
    if maximum == 1:
        fraction, worst = _bound_unobserved_fraction(evaluator, name), -1 if is_difference else 0
        low = min(low, value + fraction * (worst - value))
        high = max(high, value + fraction * (1 - value))
    elif math.isclose(low, high, abs_tol=1e-9):  # constant errors give no estimate of the variance
        return Interval(math.nan, math.nan)
    if is_difference:
        minimum, maximum = minimum - maximum, maximum - minimum
    return Interval(float(max(low, minimum)), float(min(high, maximum)))


def _bound_unobserved_fraction(evaluator: Evaluator, name: str) -> float:
    """Return the Clopper-Pearson limit for no event, overall or in a class mean's rarest class."""
    group_count, class_group_counts = evaluator.count_groups(name)
    rarest_limit = 1 - _TAIL_PROBABILITY ** (1 / min(class_group_counts))
    return max(1 - _TAIL_PROBABILITY ** (1 / group_count), rarest_limit / len(class_group_counts))
