"""The metrics of a classifier, alone or in a field pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from leafspot.data.datasets.classification import load_crop
from leafspot.evaluation import plots
from leafspot.evaluation.evaluators.base import (
    THUMBNAIL_SIZE,
    Confusion,
    EvaluatedSample,
    EvaluationContext,
    Evaluator,
    MetricsByClass,
    Plots,
    make_confusion,
)
from leafspot.images.drawing import load_thumbnail
from leafspot.metrics import classification
from leafspot.results import FieldDiagnosis
from leafspot.structures import Sample

_NO_LEAF = "(no leaf)"


class ClassificationEvaluator(Evaluator):
    """A sample's statistics are its true label. A result without a leaf counts as an error."""

    ground_truth = "labels"
    main = ("balanced_accuracy", "accuracy", "f1")

    def __init__(self, samples: Sequence[EvaluatedSample], class_names: Sequence[str]) -> None:
        super().__init__(samples, class_names)
        self.results = [sample.result for sample in samples]
        labels = {name: label for label, name in enumerate(class_names)}
        self.y_true = np.array([sample.statistics for sample in samples])
        self.y_pred = np.array(
            [labels.get(result.name, classification.NO_PREDICTION) for result in self.results]
        )
        self.probabilities = np.array(
            [[result.probabilities.get(name, 0) for name in class_names] for result in self.results]
        )
        self.confusion_matrix = self._compute_confusion_matrix()

    @staticmethod
    def compute_statistics(result: Any, sample: Sample, context: EvaluationContext) -> int:
        return context.label_map[int(sample.labels)]

    def _compute_confusion_matrix(self, weights: np.ndarray | None = None) -> np.ndarray:
        return classification.compute_confusion_matrix(
            self.y_pred, self.y_true, len(self.class_names), weights
        )

    def _compute_curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        return classification.compute_precision_recall_curve(
            self.probabilities[:, label], self.y_true == label
        )

    def compute_summary_metrics(self, weights: np.ndarray) -> dict[str, float]:
        return classification.compute_summary_metrics(self._compute_confusion_matrix(weights))

    def get_support(self, name: str) -> np.ndarray:
        is_in_class = self.y_true[:, None] == np.arange(len(self.class_names))
        return is_in_class.any(1) if name == "accuracy" else is_in_class

    def compute_secondary_metrics(self) -> dict[str, float]:
        has_leaf_stage = any(isinstance(result, FieldDiagnosis) for result in self.results)
        return {"no_leaf": int(self.confusion_matrix[:, -1].sum())} if has_leaf_stage else {}

    def compute_per_class_metrics(self) -> MetricsByClass:
        metrics = classification.compute_per_class_metrics(self.confusion_matrix)
        return {
            self.class_names[label]: {
                **{name: float(values[label]) for name, values in metrics.items()},
                "ap": classification.compute_average_precision(*self._compute_curve(label)),
                "samples": int(self.confusion_matrix[label].sum()),
            }
            for label in np.unique(self.y_true)
        }

    def compute_confusion(self) -> Confusion:
        matrix, names = self.confusion_matrix, self.class_names
        return make_confusion(matrix, names, [*names, _NO_LEAF] if matrix[:, -1].any() else names)

    def compute_error_scores(self) -> np.ndarray:
        return (self.y_pred != self.y_true) * (1 + self.probabilities.max(1))

    def draw_error(self, index: int) -> tuple[Image.Image, str]:
        sample, result = self.samples[index].sample, self.results[index]
        photo = load_crop(sample) if len(sample.boxes) else sample.path
        if isinstance(result, FieldDiagnosis):
            image = replace(result, photo=photo).plot(THUMBNAIL_SIZE)
        else:
            image = load_thumbnail(photo, THUMBNAIL_SIZE)
        confidence = f"({self.probabilities[index].max():.0%})" + ", unsure" * result.unsure
        prediction = f"{result.name} {confidence}" if result.name else _NO_LEAF
        return image, f"{sample.names[0]}, taken for {prediction}"

    def get_plots(self) -> Plots:
        names = self.class_names
        curves = {names[label]: self._compute_curve(label) for label in np.unique(self.y_true)}
        functions: Plots = {"precision_recall": partial(plots.plot_precision_recall, curves)}
        embedded = [sample for sample in self.samples if sample.result.embedding is not None]
        # Each model has its own `class_names` object, and two folds' embeddings share no space.
        if len(embedded) > 2 and len({id(sample.result.class_names) for sample in embedded}) == 1:
            vectors = np.stack([sample.result.embedding.numpy() for sample in embedded])
            labels = np.array([sample.statistics for sample in embedded])
            functions["embeddings"] = partial(plots.plot_embeddings, vectors, labels, names)
        return functions
