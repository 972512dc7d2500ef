"""The report of one evaluation."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from leafspot._utils.display import Displayable, Table
from leafspot._utils.files import write_files_atomically
from leafspot.data.catalog.building import Groups, get_group_keys
from leafspot.errors import check_type
from leafspot.evaluation import bootstrap, pages, plots, saving
from leafspot.evaluation.evaluators.base import (
    Confusion,
    EvaluatedSample,
    Evaluator,
    MetricsByClass,
)

_MAX_ERROR_EXAMPLES = 12
_MAX_MATRIX_WIDTH = 120  # characters; a wider confusion matrix is displayed as a list
_SPLIT_NOTES = {
    "train": "These are training photos: the metrics do not estimate performance on new ones.",
    "val": "These are validation photos: the metrics are optimistic if they selected the model's "
    "weights or threshold. Use a test split, or cross_validate.",
}


class Report(Displayable):
    """The result of `evaluate`. Print it, display it in a notebook, or `save` it.

    Each property is computed on first access.

    Attributes:
        title: The heading of the saved page.
        split: The split that was evaluated.
        excluded_count: The number of its samples that were excluded as duplicates of training or
            validation photos, or for sharing a group with one. None within a breakdown.
        breakdown: The result of `by` for the grouping passed to `evaluate`, if any.
        scores: The task's evaluator, which holds the evaluated `samples`.

    Examples:
        >>> report = leafspot.evaluate(lambda path: "rust", data.photo_labels(), "train")
        >>> low, high = report.intervals["accuracy"]
        >>> low < report.metrics["accuracy"] < high
        True
        >>> report.per_class["rust"]["recall"], list(report.figures())
        (1.0, ['precision_recall', 'confusion'])
    """

    def __init__(
        self,
        scores: Evaluator,
        root: Path,
        costs: Mapping[str, float] | None = None,
        history: Sequence[Mapping[str, float]] = (),
    ) -> None:
        self.scores, self.root = scores, root
        self.costs, self.history = dict(costs or {}), list(history)
        self.title, self.split = root.name, "test"
        self.excluded_count: int | None = None
        self.breakdown: Breakdown | None = None

    @cached_property
    def raw_metrics(self) -> dict[str, float]:
        """The values of `metrics` without the minimum group count: to aggregate, not to quote."""
        counts = {"samples": len(self.scores.samples), "groups": len(set(self.scores.groups))}
        if self.excluded_count is not None:
            counts["excluded_duplicates"] = self.excluded_count
        return self._summary_metrics | self._secondary_metrics | self.costs | counts

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The overall metrics by name. One with too few groups is NaN, and `notes` says so."""
        withheld = dict.fromkeys(self._withheld_names, math.nan)
        return self.raw_metrics | self._withhold_ratios(self._secondary_metrics) | withheld

    @cached_property
    def intervals(self) -> dict[str, bootstrap.Interval]:
        """The 95% confidence interval of each summary metric, over groups of photos."""
        return {
            name: bootstrap.compute_interval(self.scores, name, self.metrics[name], values)
            for name, values in bootstrap.resample_metrics(self.scores, self.scores.groups).items()
        }

    @cached_property
    def per_class(self) -> MetricsByClass:
        """The metrics of each class that has ground truth, by class name."""
        rows = self.scores.compute_per_class_metrics()
        return {name: self._withhold_ratios(row) for name, row in rows.items()}

    @cached_property
    def confusion(self) -> Confusion | None:
        """The counts by true class name, then by predicted class name. None for masks."""
        return self.scores.compute_confusion()

    @property
    def notes(self) -> list[str]:
        """The metrics' limitations: the split, too few groups, excluded samples, missed leaves."""
        notes = [_SPLIT_NOTES[self.split]] if self.split in _SPLIT_NOTES else []
        if self._withheld_names:
            notes.append(bootstrap.describe_withheld_metrics(self._withheld_names))
        if self.excluded_count:
            notes.append(
                f"{self.excluded_count} of {self.excluded_count + len(self.scores.samples)} "
                f"{self.split} samples are excluded: they are duplicates of photos that the model "
                "was fitted on, or share a group with one."
            )
        if missed_count := self._secondary_metrics.get("missed"):
            notes.append(f"Leaves missed: {missed_count}. Severity metrics cover the others only.")
        return notes

    @cached_property
    def _summary_metrics(self) -> dict[str, float]:
        return self.scores.compute_summary_metrics(np.ones(len(self.scores.samples)))

    @cached_property
    def _secondary_metrics(self) -> dict[str, float]:
        return self.scores.compute_secondary_metrics()

    @cached_property
    def _withheld_names(self) -> list[str]:
        return [n for n in self._summary_metrics if not bootstrap.has_enough_groups(n, self.scores)]

    def _withhold_ratios(self, metrics: dict[str, float]) -> dict[str, float]:
        """Replace all but counts and the threshold with NaN, if the first metric is withheld."""
        if next(iter(self._summary_metrics)) not in self._withheld_names:
            return metrics
        return {
            name: value if isinstance(value, int) or name == "score_threshold" else math.nan
            for name, value in metrics.items()
        }

    def by(self, grouping: Groups) -> Breakdown:
        """Split the report into subsets, such as sunny and cloudy.

        Args:
            grouping: Gives each photo's subset: a function of its path, or a mapping from its name.

        Returns:
            A complete report for each subset.

        Raises:
            DataError: If a mapping lacks a photo.
        """
        names = get_subset_names([sample.sample.path for sample in self.scores.samples], grouping)
        subsets = defaultdict(list)
        for name, sample in zip(names, self.scores.samples, strict=True):
            subsets[name].append(sample)
        return Breakdown({name: self.of(subsets[name]) for name in sorted(subsets)})

    def of(self, cases: Sequence[EvaluatedSample]) -> Report:
        """Return a report of the same task on `cases`, items of any report's `scores.samples`."""
        report = Report(type(self.scores)(cases, self.scores.class_names), self.root)
        report.split = self.split
        return report

    def iter_tables(self) -> Iterator[Table]:
        rows = [[name, v, *self.intervals.get(name, ("", ""))] for name, v in self.metrics.items()]
        yield Table("Notes", ["note"], [[note] for note in self.notes])
        yield Table("Overall", ["figure", "value", "95% from", "to"], rows)
        yield _make_class_table("Classes", "class", self.per_class)
        confusion = self.confusion or {}
        if sum(len(name) + 3 for name in confusion) <= _MAX_MATRIX_WIDTH:
            yield self._make_confusion_table()
        else:
            cells = [(true, *cell) for true, row in confusion.items() for cell in row.items()]
            errors = [(true, name, count) for true, name, count in cells if count and name != true]
            errors.sort(key=lambda error: -error[2])
            yield Table("Errors", ["true", "predicted", "count"], errors)
        if self.breakdown:
            yield from self.breakdown.iter_tables()

    def _make_confusion_table(self) -> Table:
        return _make_class_table("Confusion", "true / predicted", self.confusion or {})

    def figures(self) -> dict[str, Figure]:
        """Return the plots as new Matplotlib figures by name, to adjust and save yourself."""
        functions = self.scores.get_plots()
        if self.confusion:
            functions["confusion"] = partial(plots.plot_confusion, self.confusion)
        if self.history:
            functions["training"] = partial(plots.plot_history, self.history)
        with plots.use_style(self.scores.class_names):
            return {name: plots.make_figure(function) for name, function in functions.items()}

    def document(self) -> dict[str, Any]:
        """Return the content of `report.json`."""
        keys = ("title", "metrics", "intervals", "per_class", "confusion", "notes")
        subsets = {name: report.document() for name, report in (self.breakdown or {}).items()}
        return {key: getattr(self, key) for key in keys} | ({"by": subsets} if subsets else {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `report.html`, `report.json`, each table as CSV, and each figure as PDF and PNG.

        Args:
            folder: The output directory, which is created. An earlier report in it is replaced.

        Raises:
            LeafspotError: If that would overwrite a file that no report wrote.
        """
        with saving.replace_saved_files(folder, "report") as directory:
            self.write(directory)

    def write(self, folder: Path) -> None:
        """Write the files of `save` to `folder`, without checking which files they overwrite."""
        with write_files_atomically(folder) as directory, plots.use_style(self.scores.class_names):
            saving.write_tables([*self.iter_tables(), self._make_confusion_table()], directory)
            saving.write_json(self.document(), directory / "report.json")
            figures = self.figures()
            for name, figure in figures.items():
                (directory / f"{name}.pdf").write_bytes(plots.render_figure(figure, "pdf"))
                (directory / f"{name}.png").write_bytes(plots.render_figure(figure, "png"))
            page = pages.render_page(
                "report.html",
                self.title,
                report=self,
                plots={name: plots.render_figure(figures[name], "svg") for name in figures},
                errors=list(self._draw_largest_errors()),
            )
            (directory / "report.html").write_text(page, encoding="utf-8")

    def _draw_largest_errors(self) -> Iterator[tuple[str, Any, str]]:
        """Yield the photo name, image and caption of each."""
        error_scores = self.scores.compute_error_scores()
        count = min(_MAX_ERROR_EXAMPLES, np.count_nonzero(error_scores > 0))
        for index in np.argsort(-error_scores, kind="stable")[:count].tolist():
            path = self.scores.samples[index].sample.path
            # The page may be shared, so it shows no directory above the dataset's root.
            name = path.relative_to(self.root) if path.is_relative_to(self.root) else path.name
            yield str(name), *self.scores.draw_error(index)


class Breakdown(Displayable, dict[str, Report]):
    """A dict of reports by subset name, from `Report.by`. It displays their summary metrics.

    Examples:
        >>> report = leafspot.evaluate(lambda path: "rust", data.photo_labels(), "train")
        >>> breakdown = report.by(lambda path: "even" if path.stem[-1] in "02468" else "odd")
        >>> list(breakdown), breakdown["odd"].per_class["rust"]["recall"]
        (['even', 'odd'], 1.0)
    """

    def iter_tables(self) -> Iterator[Table]:
        rows = [
            [subset, report.metrics["samples"], name, report.metrics[name], *interval]
            for subset, report in self.items()
            for name, interval in report.intervals.items()
        ]
        yield Table("Breakdown", ["part", "samples", "figure", "value", "95% from", "to"], rows)
        notes = [[subset, note] for subset, report in self.items() for note in report.notes]
        yield Table("Breakdown notes", ["part", "note"], notes)


def get_subset_names(paths: Sequence[Path], grouping: Groups) -> list[str]:
    """Return the name of each photo's subset in a breakdown."""
    expected = "by= as a function of a photo's path, or a dict by photo name"
    check_type(callable(grouping) or isinstance(grouping, Mapping), grouping, expected)
    return [str(key) for key in get_group_keys(paths, grouping, "by")]


def _make_class_table(title: str, header: str, rows: Mapping[str, Mapping[str, float]]) -> Table:
    columns = [header, *next(iter(rows.values()), ())]
    return Table(title, columns, [[name, *row.values()] for name, row in rows.items()])
