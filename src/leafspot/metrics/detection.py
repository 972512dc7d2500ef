"""Box matching and average precision by COCO's rules, with no cap on the detections in an image.

Shapes: D detections, G ground-truth boxes, P overlapping pairs of the two, T IoU thresholds.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from leafspot.errors import LeafspotError
from leafspot.metrics.base import SampleMetric
from leafspot.ops.boxes import compute_box_areas, compute_coverage, compute_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}
_OVERLAP_DTYPES = (np.float32, int, float, float, int, float, int, int, float)
_MAX_BLOCK_PAIRS = 1 << 20


class Overlaps(NamedTuple):
    """An image's detections by descending score, its ground truth, and the pairs of IoU >= 0.5."""

    scores: np.ndarray  # (D,)
    labels: np.ndarray
    areas: np.ndarray
    crowd_coverage: np.ndarray  # the fraction that lies in an ignored region of its class
    gt_labels: np.ndarray  # (G,)
    gt_areas: np.ndarray
    detection_indices: np.ndarray  # (P,)
    gt_indices: np.ndarray
    ious: np.ndarray


class Matches(NamedTuple):
    """The outcome of each detection in a set of images."""

    scores: np.ndarray  # (D,)
    labels: np.ndarray
    image_indices: np.ndarray
    outcomes: np.ndarray  # (D, T): 1 true positive, 0 false positive, -1 ignored
    gt_labels: np.ndarray  # (G,)
    gt_image_indices: np.ndarray


def compute_overlaps(prediction: Mapping[str, Tensor], target: Mapping[str, Any]) -> Overlaps:
    """Compute one image's overlaps from the dicts of `MeanAveragePrecision.update`."""
    boxes, scores, labels = (prediction[k].detach().cpu() for k in ("boxes", "scores", "labels"))
    gt_boxes, gt_labels = target["boxes"].cpu().double().reshape(-1, 4), target["labels"].cpu()
    if not (len(boxes) == len(scores) == len(labels) and len(gt_boxes) == len(gt_labels)):
        raise LeafspotError(
            f"An image in preds has {len(boxes)} boxes, {len(scores)} scores and {len(labels)} "
            f"labels, and in target {len(gt_boxes)} boxes and {len(gt_labels)} labels. "
            "Give one of each for every box."
        )
    scores, order = scores.float().sort(descending=True, stable=True)
    boxes, labels = boxes.double().reshape(-1, 4)[order], labels[order]
    is_crowd = target.get("iscrowd", torch.zeros_like(gt_labels)).cpu().bool()
    coverage = boxes.new_zeros(len(boxes))
    for label in set(gt_labels[is_crowd].tolist()):
        regions = gt_boxes[is_crowd & (gt_labels == label)]
        coverage[labels == label] = compute_coverage(boxes[labels == label], regions)
    gt_areas = compute_box_areas(gt_boxes)
    if (areas := target.get("area")) is not None:
        gt_areas = gt_areas.where(areas.isnan().cpu(), areas.cpu())
    gt_boxes, gt_labels, gt_areas = gt_boxes[~is_crowd], gt_labels[~is_crowd], gt_areas[~is_crowd]
    pairs = []
    for rows in torch.arange(len(boxes)).split(_MAX_BLOCK_PAIRS // (len(gt_boxes) + 1) + 1):
        ious = compute_iou(boxes[rows, None], gt_boxes)
        row, column = (ious >= IOU_THRESHOLDS[0]).nonzero().unbind(1)
        pairs.append((rows[row], column, ious[row, column]))
    columns = [scores, labels, compute_box_areas(boxes), coverage, gt_labels, gt_areas]
    columns += [torch.cat(column) for column in zip(*pairs, strict=True)]
    return Overlaps(*(column.numpy() for column in columns))


def match_detections(
    images: Sequence[Overlaps], area_range: tuple[float, float] = (0, math.inf)
) -> Matches:
    """Assign each ground-truth box to the highest-scored detection of its class that overlaps it.

    Ground truth and false positives whose area is outside `area_range` are ignored.
    """
    overlaps, image_indices, gt_image_indices = _concatenate_overlaps(images)
    detections, gts, ious = overlaps.detection_indices, overlaps.gt_indices, overlaps.ious
    is_outside, is_gt_outside = (
        (areas < area_range[0]) | (areas > area_range[1])
        for areas in (overlaps.areas, overlaps.gt_areas)
    )
    is_ignored = (overlaps.crowd_coverage[:, None] >= IOU_THRESHOLDS) | is_outside[:, None]
    outcomes = -is_ignored.astype(np.int8)

    order = np.lexsort((-gts, -ious, is_gt_outside[gts], detections))
    is_same_class = overlaps.labels[detections] == overlaps.gt_labels[gts]
    # An ignored box stays free for the next detection if a crowd region overlaps this one more.
    prefers_crowd = is_gt_outside[gts] & (overlaps.crowd_coverage[detections] > ious)
    order = order[(is_same_class & ~prefers_crowd)[order]]
    for column, threshold in enumerate(IOU_THRESHOLDS):
        order = order[ious[order] >= threshold]
        matched_detections, matched_gts = _match_greedily(detections[order], gts[order])
        outcomes[matched_detections, column] = np.where(is_gt_outside[matched_gts], -1, 1)
    ground_truth = (overlaps.gt_labels[~is_gt_outside], gt_image_indices[~is_gt_outside])
    return Matches(overlaps.scores, overlaps.labels, image_indices, outcomes, *ground_truth)


def compute_confusion_matrix(
    images: Sequence[Overlaps], is_reported: np.ndarray, class_count: int
) -> np.ndarray:
    """Count the `is_reported` (D,) detections at IoU 0.5, with the true classes in rows.

    The last row is false positives, and the last column false negatives.
    """
    overlaps, _, _ = _concatenate_overlaps(images)
    detections, gts = _match_across_classes(overlaps, is_reported)
    is_false_positive = is_reported & (overlaps.crowd_coverage < 0.5)
    y_pred = np.full(len(overlaps.gt_labels), class_count)
    is_false_positive[detections], y_pred[gts] = False, overlaps.labels[detections]
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    np.add.at(matrix, (overlaps.gt_labels, y_pred), 1)
    np.add.at(matrix, (class_count, overlaps.labels[is_false_positive]), 1)
    return matrix


def find_false_negatives(image: Overlaps, is_reported: np.ndarray) -> np.ndarray:
    """Flag the ground-truth boxes that no `is_reported` detection of their class matches, (G,)."""
    detections, gts = _match_across_classes(image, is_reported)
    is_same_class = image.labels[detections] == image.gt_labels[gts]
    return ~np.isin(np.arange(len(image.gt_labels)), gts[is_same_class])


def _match_across_classes(
    overlaps: Overlaps, is_reported: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return detection and ground-truth indices at IoU 0.5: of equal classes first, then of any."""
    detections, gts = overlaps.detection_indices, overlaps.gt_indices
    is_other_class = overlaps.labels[detections] != overlaps.gt_labels[gts]
    order = np.lexsort((-gts, -overlaps.ious, detections, is_other_class))
    order = order[is_reported[detections][order]]
    return _match_greedily(detections[order], gts[order])


def _concatenate_overlaps(images: Sequence[Overlaps]) -> tuple[Overlaps, np.ndarray, np.ndarray]:
    """Return the images as one, and the image index of each detection and ground-truth box."""
    empty_columns = (np.zeros(0, dtype) for dtype in _OVERLAP_DTYPES)
    overlaps = Overlaps(*map(np.concatenate, zip(empty_columns, *images, strict=True)))
    lengths = [(len(image.labels), len(image.gt_labels), len(image.ious)) for image in images]
    counts, gt_counts, pair_counts = np.array(lengths, int).reshape(-1, 3).T
    overlaps.detection_indices[:] += (counts.cumsum() - counts).repeat(pair_counts)
    overlaps.gt_indices[:] += (gt_counts.cumsum() - gt_counts).repeat(pair_counts)
    return overlaps, np.arange(len(images)).repeat(counts), np.arange(len(images)).repeat(gt_counts)


def _match_greedily(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that a sequential pass selects if it uses each index once.

    A pair that is the first for both its indices is always selected, so a few rounds suffice.
    """
    rows, is_selected = np.arange(len(left)), np.zeros(len(left), bool)
    while len(rows):
        first_rows = (np.unique(indices[rows], return_index=True)[1] for indices in (left, right))
        selected = rows[np.intersect1d(*first_rows, assume_unique=True)]  # type: ignore[call-overload]
        is_selected[selected] = True
        rows = rows[~np.isin(left[rows], left[selected]) & ~np.isin(right[rows], right[selected])]
    return left[is_selected], right[is_selected]


class Ranking:
    """One class's detections, sorted once for any number of bootstrap resamples."""

    def __init__(self, matches: Matches, label: int) -> None:
        rows = np.flatnonzero(matches.labels == label)
        rows = rows[np.argsort(-matches.scores[rows], kind="stable")]
        self.image_indices = matches.image_indices[rows]
        self.gt_image_indices = matches.gt_image_indices[matches.gt_labels == label]
        self.columns = []
        for outcomes in matches.outcomes[rows].T:
            matched, ignored = np.flatnonzero(outcomes > 0), np.flatnonzero(outcomes < 0)
            self.columns.append((matched, ignored, np.searchsorted(ignored, matched)))

    def compute_precisions(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the interpolated precision at `RECALL_THRESHOLDS`, (T, 101).

        `weights` is the multiplicity of each image. The result is NaN without ground truth.
        """
        indices, gt_indices = self.image_indices, self.gt_image_indices
        counts = np.ones(len(indices)) if weights is None else weights[indices]
        gt_count = len(gt_indices) if weights is None else weights[gt_indices].sum()
        curves = np.full((len(self.columns), len(RECALL_THRESHOLDS)), np.nan)
        cumulative_counts = counts.cumsum()
        for row, (matched, ignored, ignored_before) in enumerate(self.columns if gt_count else ()):
            true_positives, positives = counts[matched].cumsum(), cumulative_counts[matched]
            if len(ignored):
                positives -= np.append(0, counts[ignored].cumsum())[ignored_before]
            precision = np.append(true_positives / np.maximum(positives, 1), 0)
            starts = np.searchsorted(true_positives / gt_count, RECALL_THRESHOLDS)
            maxima = np.maximum.reduceat(precision, starts)
            curves[row, ::-1] = np.maximum.accumulate(maxima[::-1])
        return curves


def rank_by_class(matches: Matches) -> dict[int, Ranking]:
    """Return the ranking of each class that has ground truth."""
    return {label: Ranking(matches, label) for label in np.unique(matches.gt_labels).tolist()}


def compute_map(
    rankings: dict[int, Ranking], weights: np.ndarray | None = None
) -> dict[str, float]:
    """Return `map_50` and `map` over the classes that have ground truth; NaN if none has."""
    class_aps = [ranking.compute_precisions(weights).mean(1) for ranking in rankings.values()]
    class_aps = [row for row in class_aps if not np.isnan(row[0])] or [np.array([np.nan])]
    return {"map_50": float(np.mean(class_aps, 0)[0]), "map": float(np.mean(class_aps))}


def compute_map_by_size(images: Sequence[Overlaps]) -> dict[str, float]:
    return {
        f"map_{size}": compute_map(rank_by_class(match_detections(images, area_range)))["map"]
        for size, area_range in _AREA_RANGES.items()
    }


def fit_score_threshold(*matches: Matches) -> float | None:
    """Return the score that maximises the lower of precision and recall, over all `matches`.

    There false negatives and false positives cancel, so lesion counts are unbiased. The result is
    None without detections or without ground truth.
    """
    scores, _, _, outcomes, gt_labels, _ = map(np.concatenate, zip(*matches, strict=True))
    order = np.argsort(-scores, kind="stable")
    order = order[outcomes[order, 0] >= 0]
    if len(order) == 0 or len(gt_labels) == 0:
        return None
    true_positives, positives = outcomes[order, 0].cumsum(dtype=int), np.arange(1, len(order) + 1)
    last_index = int(np.argmax(true_positives / np.maximum(positives, len(gt_labels))))
    return float(scores[order][last_index : last_index + 2].sum(dtype=np.float64)) / 2


# An image is stored as its rank, its key, the length of each column of `Overlaps`, and the columns.
_HEADER_LENGTH = 2 + len(Overlaps._fields)


class MeanAveragePrecision(SampleMetric):
    """Box mAP by COCO's rules, with no cap on the detections in an image.

    Under DDP, `DistributedSampler` repeats images so that all ranks have equally many. A repeat is
    counted once if targets have `image_id`: it is recognised by its id together with its boxes, so
    joined datasets may reuse ids. Only an image that another rank has too is ever skipped.

    Args:
        by_size: Whether to compute `map_small`, `map_medium` and `map_large` too. COCO's area
            ranges are split at 32² and 96² pixels.
        **kwargs: For `torchmetrics.Metric`.

    Attributes:
        matches: The detections of the last `compute`, matched to the ground truth of all ranks.
        image_count: The number of images in the last `compute`.
        box_count: The number of their ground-truth boxes, without `iscrowd` regions.

    Examples:
        >>> metric = leafspot.MeanAveragePrecision()
        >>> boxes, labels = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]]), torch.tensor([0, 1])
        >>> preds = [{"boxes": boxes[:1], "scores": torch.tensor([0.9]), "labels": labels[:1]}]
        >>> metric.update(preds, [{"boxes": boxes, "labels": labels}])
        >>> metric.compute()
        {'map_50': tensor(0.5000), 'map': tensor(0.5000)}
    """

    higher_is_better = True

    def __init__(self, by_size: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.by_size, self.matches = by_size, match_detections([])
        self.image_count = self.box_count = 0

    def update(
        self, preds: Sequence[Mapping[str, Tensor]], target: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add a batch of images. The tensors may be on any device.

        Args:
            preds: For each image, `boxes` (D, 4) as `xyxy` pixels, `scores` (D,) and `labels` (D,).
            target: For each image, `boxes` (G, 4) and `labels` (G,); optionally `iscrowd` (G,) to
                ignore a region, `area` (G,) to replace the box's for `by_size`, and `image_id`.

        Raises:
            LeafspotError: If the lengths of `preds` and `target`, or of an image's tensors, differ.
        """
        if len(preds) != len(target):
            raise LeafspotError(f"preds has {len(preds)} images, but target has {len(target)}.")
        rank = distributed.get_rank() if self.distributed_available_fn() else 0
        columns = [np.zeros(0)]
        for prediction, image_target in zip(preds, target, strict=True):
            overlaps = compute_overlaps(prediction, image_target)
            header = np.array([rank, _hash_target(image_target), *map(len, overlaps)])
            columns += [header, *overlaps]
        self._append_values(np.concatenate(columns))

    def compute(self) -> dict[str, Tensor]:
        """Compute the means over the classes that have ground truth.

        Returns:
            Scalars: `map_50` at IoU 0.5, and `map` over IoU 0.5 to 0.95. NaN without ground truth.
        """
        images = list(_drop_padding(_unpack_images(self._get_values())))
        self.matches = match_detections(images)
        self.image_count, self.box_count = len(images), len(self.matches.gt_labels)
        metrics = compute_map(rank_by_class(self.matches))
        metrics |= compute_map_by_size(images) if self.by_size else {}
        return self._convert_to_tensors(metrics)


def _hash_target(target: Mapping[str, Any]) -> float:
    """Return a key that is equal on all ranks; without `image_id` NaN, which equals nothing."""
    if "image_id" not in target:
        return math.nan
    fields = (target[name] for name in ("image_id", "boxes", "labels"))
    text = repr([field.tolist() if isinstance(field, Tensor) else field for field in fields])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def _unpack_images(values: np.ndarray) -> Iterator[tuple[float, float, Overlaps]]:
    while len(values):
        rank, key, *lengths = values[:_HEADER_LENGTH].tolist()
        *columns, values = np.split(values[_HEADER_LENGTH:], np.cumsum(lengths, dtype=int))
        yield rank, key, Overlaps(*map(np.asarray, columns, _OVERLAP_DTYPES, strict=True))


def _drop_padding(records: Iterable[tuple[float, float, Overlaps]]) -> Iterator[Overlaps]:
    """Skip each image that a lower rank has too.

    Different images without boxes can share a key, so one of those is skipped only where the
    sampler puts a repeat: last on its rank, and first on a lower one.
    """
    all_keys: set[float] = set()
    first_keys: set[float] = set()
    for _, rank_records in groupby(records, lambda record: record[0]):
        _, keys, images = zip(*rank_records, strict=True)
        for key, image in zip(keys, images, strict=True):
            is_last_repeat = image is images[-1] and key in first_keys
            if not (is_last_repeat or (len(image.gt_labels) and key in all_keys)):
                yield image
        all_keys.update(keys)
        first_keys.add(keys[0])
