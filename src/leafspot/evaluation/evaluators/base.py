"""The interface between a report and the metrics of one task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from PIL import Image

from leafspot.structures import Sample, Task

type Plots = dict[str, Callable[..., None]]  # each function draws on the axes that it is passed
type MetricsByClass = dict[str, dict[str, float]]
type Confusion = dict[str, dict[str, int]]

THUMBNAIL_SIZE = 640


class EvaluationContext(NamedTuple):
    """The settings of one `evaluate` call that `Evaluator.compute_statistics` reads."""

    task: Task
    data: Any
    label_map: Sequence[int]  # the model's label for each of the data's classes
    score_threshold: float | None


class EvaluatedSample(NamedTuple):
    """A sample, the model's result for it, and `Evaluator.compute_statistics` of the two."""

    sample: Sample
    identity: Hashable  # equal in two reports on the same sample
    group: int
    result: Any
    statistics: Any


class Evaluator(ABC):
    """Computes a task's metrics from evaluated samples alone, so they can be split and pooled."""

    ground_truth: ClassVar[Literal["boxes", "labels", "masks"]]
    main: ClassVar[Sequence[str]]  # the metrics that a comparison displays
    legend: ClassVar[str] = ""  # explains the images of `draw_error`
    glossary: ClassVar[str] = ""  # explains the metrics' names

    def __init__(self, samples: Sequence[EvaluatedSample], class_names: Sequence[str]) -> None:
        self.samples, self.class_names = list(samples), list(class_names)
        self.groups = np.array([sample.group for sample in samples])

    @staticmethod
    @abstractmethod
    def compute_statistics(result: Any, sample: Sample, context: EvaluationContext) -> Any:
        """Reduce a result and its ground truth to the values that the metrics are computed from."""

    @abstractmethod
    def compute_summary_metrics(self, weights: np.ndarray) -> dict[str, float]:
        """Return the metrics that get intervals. `weights` (N,) is each sample's multiplicity."""

    @abstractmethod
    def compute_error_scores(self) -> np.ndarray:
        """Return the size of each sample's error, (N,); 0 if its result is correct."""

    @abstractmethod
    def draw_error(self, index: int) -> tuple[Image.Image, str]:
        """Return an image of the sample at `index`, and its caption."""

    def get_range(self, name: str) -> tuple[float, float]:
        """Return the minimum and maximum of a summary metric."""
        return 0, 1

    def get_support(self, name: str) -> np.ndarray:
        """Flag the samples that a summary metric depends on: (N,), or (N, K) for a class mean."""
        return np.ones(len(self.samples), bool)

    def count_groups(self, name: str) -> tuple[int, list[int]]:
        """Count the groups in `get_support`: overall, and in each of its non-empty columns."""
        support = self.get_support(name).reshape(len(self.samples), -1)
        counts = [len(set(self.groups[flags])) for flags in support.T if flags.any()]
        return len(set(self.groups[support.any(1)])), counts

    def compute_secondary_metrics(self) -> dict[str, float]:
        """Return the metrics that get no intervals. Counts are of type `int`."""
        return {}

    def compute_per_class_metrics(self) -> MetricsByClass:
        return {}

    def compute_confusion(self) -> Confusion | None:
        """Return the counts by true class name, then by predicted class name."""
        return None

    def get_plots(self) -> Plots:
        return {}


def make_confusion(matrix: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> Confusion:
    """Return `matrix` as nested dicts, without the columns past the end of `columns`."""
    pairs = zip(rows, matrix.tolist(), strict=True)
    return {name: dict(zip(columns, row, strict=False)) for name, row in pairs}
