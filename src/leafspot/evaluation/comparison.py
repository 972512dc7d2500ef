"""Paired comparison of reports, with a confidence interval on each difference."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leafspot._utils.display import Displayable, Table
from leafspot.errors import DataWarning, LeafspotError, check_type
from leafspot.evaluation import bootstrap, saving
from leafspot.evaluation.cross_validation import CrossValidation
from leafspot.evaluation.evaluators.base import Evaluator
from leafspot.evaluation.report import Report

type Runs = Report | CrossValidation | Sequence[Report | CrossValidation]

_COLUMNS = (
    *("figure", "model", "value", "95% from", "to"),
    *("difference", "95% from", "to", "clear", "samples"),
)


class Estimate(NamedTuple):
    """A metric or a difference, and the bounds of its 95% confidence interval.

    Examples:
        >>> leafspot.Estimate(value=0.08, low=0.02, high=0.15).is_clear
        True
    """

    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval excludes 0."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """The result of `compare`. Print it, display it in a notebook, or `save` it.

    Attributes:
        figures: The metrics on the common samples, by model name and then by metric name.
        differences: Each later model's metrics minus the first model's, with the same keys.
        samples: The number of common samples.
        shown: The names of the metrics that are displayed and saved.
        notes: The reason for any NaN.

    Examples:
        >>> report = leafspot.evaluate(lambda path: "rust", data.photo_labels(), "train")
        >>> comparison = leafspot.compare([report, report])
        >>> list(comparison.figures), comparison.shown
        (['model 1', 'model 2'], ['balanced_accuracy', 'accuracy', 'f1'])
    """

    figures: dict[str, dict[str, Estimate]]
    differences: dict[str, dict[str, Estimate]]
    samples: int
    shown: Sequence[str]
    notes: Sequence[str] = ()

    def iter_tables(self) -> Iterator[Table]:
        rows = []
        for metric in self.shown:
            for model, estimates in self.figures.items():
                delta = self.differences.get(model, {}).get(metric)
                cells = [*delta, "yes" if delta.is_clear else "no"] if delta else [""] * 4
                rows.append([metric, model, *estimates[metric], *cells, self.samples])
        yield Table("Comparison notes", ["note"], [[note] for note in self.notes])
        yield Table("Comparison", _COLUMNS, rows)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `comparison.csv`.

        Args:
            folder: The output directory, which is created. An earlier comparison is replaced.

        Raises:
            LeafspotError: If that would overwrite a file that no comparison wrote.
        """
        with saving.replace_saved_files(folder, "comparison") as directory:
            saving.write_tables(self.iter_tables(), directory)


def compare(reports: Mapping[str, Runs] | Sequence[Runs]) -> Comparison:
    """Compare each model with the first, on the samples that all were evaluated on.

    Each bootstrap resample scores all models on the same photos, so the interval of a difference
    is narrower than the models' separate intervals suggest.

    Args:
        reports: By model name, or in a list. Each is a report, a cross-validation, or a list of
            those from several seeds, whose variance then widens the intervals.

    Returns:
        The metrics and their differences, each with its 95% interval.

    Raises:
        LeafspotError: If there are fewer than two models, their metrics differ, or they have no
            sample in common.

    Examples:
        >>> photo_data = data.photo_labels()
        >>> rust = leafspot.evaluate(lambda path: "rust", photo_data, "train")
        >>> blight = leafspot.evaluate(lambda path: "blight", photo_data, "train")
        >>> comparison = leafspot.compare({"rust": rust, "blight": blight})
        >>> difference = comparison.differences["blight"]["balanced_accuracy"]
        >>> difference.value, difference.is_clear
        (0.0, False)
    """
    check_type(isinstance(reports, Mapping | Sequence), reports, "reports as a dict or list")
    if not isinstance(reports, Mapping):
        reports = {f"model {number}": runs for number, runs in enumerate(reports, 1)}
    evaluators = _align_samples({str(name): _list_reports(runs) for name, runs in reports.items()})
    baseline, *other_models = evaluators
    reference, rng = evaluators[baseline][0], np.random.default_rng(0)
    resamples = {
        model: _resample_run_means(runs, reference.groups, rng)
        for model, runs in evaluators.items()
    }
    metrics = [name for name in resamples[baseline] if all(name in r for r in resamples.values())]

    def estimate_metric(name: str, model: str, is_difference: bool = False) -> Estimate:
        runs = evaluators[model] + (evaluators[baseline] if is_difference else [])
        if not bootstrap.has_enough_groups(name, *runs):
            return Estimate(math.nan, math.nan, math.nan)
        values = resamples[model][name] - (resamples[baseline][name] if is_difference else 0)
        interval = bootstrap.compute_interval(
            runs[0], name, values[0], values[1:], is_difference=is_difference
        )
        return Estimate(float(values[0]), *interval)

    shown = [name for name in reference.main if name in metrics]
    all_runs = [run for runs in evaluators.values() for run in runs]
    withheld = [name for name in shown if not bootstrap.has_enough_groups(name, *all_runs)]
    return Comparison(
        figures={m: {name: estimate_metric(name, m) for name in metrics} for m in evaluators},
        differences={
            model: {name: estimate_metric(name, model, is_difference=True) for name in metrics}
            for model in other_models
        },
        samples=len(reference.samples),
        shown=shown,
        notes=[bootstrap.describe_withheld_metrics(withheld)] if withheld else [],
    )


def _list_reports(runs: Runs) -> list[Report]:
    runs = runs if isinstance(runs, Sequence) else [runs]
    for run in runs:
        check_type(isinstance(run, Report | CrossValidation), run, "a Report or a CrossValidation")
    return [run.pooled if isinstance(run, CrossValidation) else run for run in runs]


def _align_samples(reports: Mapping[str, Sequence[Report]]) -> dict[str, list[Evaluator]]:
    """Return each report's evaluator on the common samples, in the order of the first report."""
    evaluators = [report.scores for runs in reports.values() for report in runs]
    if len(reports) < 2 or not all(reports.values()) or len(set(map(type, evaluators))) > 1:
        types = {name: [type(r.scores).__name__ for r in runs] for name, runs in reports.items()}
        raise LeafspotError(f"reports must be of two or more models of one task, not {types}.")
    common = set.intersection(*({s.identity for s in e.samples} for e in evaluators))
    if not common:
        raise LeafspotError("The reports have no sample in common. Evaluate them on one split.")
    order = [sample.identity for sample in evaluators[0].samples if sample.identity in common]
    if len(order) < (max_count := max(len(evaluator.samples) for evaluator in evaluators)):
        warnings.warn(
            f"The reports are compared on the {len(order)} of {max_count} samples that all have.",
            DataWarning,
            stacklevel=3,
        )

    def select_samples(report: Report) -> Evaluator:
        samples = {sample.identity: sample for sample in report.scores.samples}
        return report.of([samples[identity] for identity in order]).scores

    return {name: list(map(select_samples, runs)) for name, runs in reports.items()}


def _resample_run_means(
    runs: Sequence[Evaluator], groups: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each metric's mean over `runs`: at index 0 on the samples, then in each resample."""
    metrics = [run.compute_summary_metrics(np.ones(len(groups))) for run in runs]
    resamples, means = [bootstrap.resample_metrics(run, groups) for run in runs], {}
    for name in metrics[0]:
        values = np.array([run[name] for run in metrics])
        resampled_means = np.mean([run[name] for run in resamples], 0)
        if len(runs) > 1:  # too few to resample, so Student's t gives the error of their mean
            standard_error = values.std(ddof=1) / len(runs) ** 0.5
            resampled_means += standard_error * rng.standard_t(len(runs) - 1, len(resampled_means))
        means[name] = np.append(values.mean(), resampled_means)
    return means
