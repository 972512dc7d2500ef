"""The metrics of a detector."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image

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
from leafspot.images import drawing
from leafspot.metrics import classification, detection
from leafspot.results import Detections
from leafspot.structures import Sample

_BLUE, _YELLOW, _RED = 1, 0, 7  # indices into the drawing palette


class DetectionEvaluator(Evaluator):
    """A sample's statistics are its overlaps and the score threshold, which varies by fold."""

    ground_truth = "boxes"
    main = ("map_50", "map", "f1")
    legend = "Blue boxes are correct, yellow ones false alarms, and red ones missed lesions."
    glossary = (
        "ap_50 is average precision where a box must overlap its lesion by an IoU of 0.5, and ap "
        "its mean over IoUs from 0.5 to 0.95. map_50 and map are their means over the classes. "
        "count_error is the median relative error of a diseased photo's lesion count."
    )

    def __init__(self, samples: Sequence[EvaluatedSample], class_names: Sequence[str]) -> None:
        super().__init__(samples, class_names)
        self.overlaps, thresholds = zip(*(sample.statistics for sample in samples), strict=True)
        self.thresholds = np.array(thresholds, np.float32)
        self.matches = matches = detection.match_detections(self.overlaps)
        self.rankings = detection.rank_by_class(matches)
        self.is_reported = matches.scores >= self.thresholds[matches.image_indices]
        self.outcomes = np.where(self.is_reported, matches.outcomes[:, 0], -1)
        # True positives, predictions and ground-truth boxes, by image and class.
        self.counts = np.zeros((3, len(samples), len(class_names)))
        np.add.at(self.counts[0], (matches.image_indices, matches.labels), self.outcomes > 0)
        np.add.at(self.counts[1], (matches.image_indices, matches.labels), self.outcomes >= 0)
        np.add.at(self.counts[2], (matches.gt_image_indices, matches.gt_labels), 1)
        self.image_counts = self.counts.sum(2)

    @staticmethod
    def compute_statistics(
        result: Detections, sample: Sample, context: EvaluationContext
    ) -> tuple[detection.Overlaps, float | None]:
        return compute_sample_overlaps(result, sample, context.label_map), context.score_threshold

    def compute_summary_metrics(self, weights: np.ndarray) -> dict[str, float]:
        _, predicted_counts, true_counts = self.image_counts
        errors = np.abs(predicted_counts / true_counts.clip(min=1) - 1)
        errors = errors.repeat(weights.astype(int) * (true_counts > 0))
        metrics = classification.compute_precision_recall_f1(*self.image_counts @ weights)
        return (
            detection.compute_map(self.rankings, weights)
            | {name: float(value) for name, value in metrics.items()}
            | {"count_error": float(np.median(errors)) if len(errors) else math.nan}
        )

    def get_range(self, name: str) -> tuple[float, float]:
        return 0, math.inf if name == "count_error" else 1

    def get_support(self, name: str) -> np.ndarray:
        if name in ("map_50", "map"):
            return self.counts[2] > 0
        return self.image_counts[1 if name == "precision" else 2] > 0

    def compute_secondary_metrics(self) -> dict[str, float]:
        threshold = float(self.thresholds.mean(dtype=float))
        return detection.compute_map_by_size(self.overlaps) | {"score_threshold": threshold}

    def compute_per_class_metrics(self) -> MetricsByClass:
        metrics = classification.compute_precision_recall_f1(*self.counts.sum(1))
        return {
            self.class_names[label]: {
                "ap_50": float((precisions := ranking.compute_precisions())[0].mean()),
                "ap": float(precisions.mean()),
                **{name: float(values[label]) for name, values in metrics.items()},
                "lesions": len(ranking.gt_image_indices),
            }
            for label, ranking in self.rankings.items()
        }

    def compute_confusion(self) -> Confusion:
        names = self.class_names
        matrix = detection.compute_confusion_matrix(self.overlaps, self.is_reported, len(names))
        return make_confusion(matrix, [*names, plots.FALSE_POSITIVE_ROW], [*names, "(missed)"])

    def compute_error_scores(self) -> np.ndarray:
        box_counts = self.image_counts[1:].sum(0)
        return (box_counts - 2 * self.image_counts[0]) / np.sqrt(box_counts + 1)

    def draw_error(self, index: int) -> tuple[Image.Image, str]:
        sample, result = self.samples[index].sample, self.samples[index].result
        rows = self.matches.image_indices == index
        boxes = result.boxes[result.scores.argsort(descending=True, stable=True)]
        is_missed = detection.find_false_negatives(self.overlaps[index], self.is_reported[rows])
        image = drawing.load_thumbnail(sample.path, THUMBNAIL_SIZE)
        for colour, subset in (
            (_BLUE, boxes[self.outcomes[rows] == 1]),
            (_YELLOW, boxes[self.outcomes[rows] == 0]),
            (_RED, sample.boxes[~sample.difficult][is_missed]),
        ):
            drawing.draw_boxes(image, sample.size, subset, torch.full((len(subset),), colour))
        tp, predicted_count, gt_count = self.image_counts[:, index].astype(int)
        return image, f"{gt_count - tp} of {gt_count} missed; false alarms: {predicted_count - tp}"

    def get_plots(self) -> Plots:
        curves = {
            self.class_names[label]: (detection.RECALL_THRESHOLDS, ranking.compute_precisions()[0])
            for label, ranking in self.rankings.items()
        }
        return {"precision_recall": partial(plots.plot_precision_recall, curves)} if curves else {}


def compute_sample_overlaps(
    result: Detections, sample: Sample, label_map: Sequence[int]
) -> detection.Overlaps:
    """`label_map` has the model's label for each of the data's classes."""
    labels = torch.tensor(label_map, dtype=torch.long)[sample.labels]
    return detection.compute_overlaps(
        {"boxes": result.boxes, "scores": result.scores, "labels": result.labels},
        {
            "boxes": sample.boxes,
            "labels": labels,
            "iscrowd": sample.difficult,
            "area": sample.areas,
        },
    )
