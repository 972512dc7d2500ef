import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics import MetricCollection

from leafspot import LeafspotError, MeanAveragePrecision
from leafspot.metrics import detection

COCO_STAT_INDICES = {"map": 0, "map_50": 1, "map_small": 3, "map_medium": 4, "map_large": 5}


def make_box_row(count):
    x = torch.arange(count) * 20.0
    return torch.stack([x, x * 0, x + 10, x * 0 + 10], 1)


def compute_single_class_metric(boxes, scores, gt_boxes):
    metric, labels = MeanAveragePrecision(), torch.zeros(500, dtype=torch.long)
    metric.update(
        [{"boxes": boxes, "scores": torch.tensor(scores), "labels": labels[: len(boxes)]}],
        [{"boxes": gt_boxes, "labels": labels[: len(gt_boxes)]}],
    )
    return metric.compute(), metric.matches


def make_crowded_images(seed):
    """Return predictions and targets in which detections compete for ground-truth boxes."""
    torch.manual_seed(seed)
    preds, targets = [], []
    for image_id in range(12):
        count = image_id * 2
        corners = torch.rand(count, 2) * 40
        boxes = torch.cat([corners, corners + 15 + torch.rand(count, 2) * 20], 1)
        boxes *= 1 + image_id % 4
        # Half of the boxes have an area, which is smaller than the box's own.
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) * torch.rand(count)
        areas[::2] = torch.nan
        targets.append(
            {"boxes": boxes, "labels": torch.randint(3, (count,)), "area": areas}
            | {"iscrowd": (torch.rand(count) < 0.1).long()}
        )
        preds.append(
            {"boxes": boxes.repeat(3, 1) + torch.randn(3 * count, 4) * 2}
            | {"scores": torch.rand(3 * count), "labels": torch.randint(3, (3 * count,))}
        )
    return preds, targets


def convert_to_coco_rows(images):
    rows = []
    for image_id, image in enumerate(images):
        for values in zip(*(column.tolist() for column in image.values()), strict=True):
            row = dict(zip(image, values, strict=True))
            x1, y1, x2, y2 = row["boxes"]
            if np.isnan(row.get("area", np.nan)):
                row["area"] = (x2 - x1) * (y2 - y1)
            row |= {"id": len(rows) + 1, "image_id": image_id, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            rows.append(row | {"category_id": row["labels"], "score": row.get("scores")})
    return rows


def evaluate_with_pycocotools(preds, targets):
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(targets))],
        "categories": [{"id": label} for label in range(3)],
        "annotations": convert_to_coco_rows(targets),
    }
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(convert_to_coco_rows(preds)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    stats = np.where(evaluator.stats < 0, np.nan, evaluator.stats)
    expected = {name: stats[index] for name, index in COCO_STAT_INDICES.items()}
    return pytest.approx(expected, abs=1e-5, nan_ok=True)


def convert_to_floats(metrics):
    return {name: value.item() for name, value in metrics.items()}


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_pycocotools(seed):
    preds, targets = make_crowded_images(seed)
    metric = MeanAveragePrecision(by_size=True)
    metric.update(preds[:5], targets[:5])
    metric.update(preds[5:], targets[5:])
    assert convert_to_floats(metric.compute()) == evaluate_with_pycocotools(preds, targets)
    assert metric.image_count == 12
    assert metric.box_count == sum((target["iscrowd"] == 0).sum() for target in targets)


def test_forward_returns_batch_value_and_accumulates():
    preds, targets = make_crowded_images(0)
    metric = MeanAveragePrecision(by_size=True)
    for batch in (slice(6), slice(6, None)):
        actual = convert_to_floats(metric(preds[batch], targets[batch]))
        assert actual == evaluate_with_pycocotools(preds[batch], targets[batch])
    assert convert_to_floats(metric.compute()) == evaluate_with_pycocotools(preds, targets)


def test_metric_collection_accumulates_and_resets():
    preds, targets = make_crowded_images(0)
    collection = MetricCollection([MeanAveragePrecision(by_size=True)]).clone()
    collection.update(preds[:3], targets[:3])
    collection.reset()
    for prediction, target in zip(preds[3:], targets[3:], strict=True):
        collection.update(preds=[prediction], target=[target])
    expected = evaluate_with_pycocotools(preds[3:], targets[3:])
    assert convert_to_floats(collection.compute()) == expected
    assert not collection.state_dict()


def test_image_weights_equal_repeated_images():
    images = list(map(detection.compute_overlaps, *make_crowded_images(0), strict=True))
    counts = np.random.default_rng(0).integers(0, 3, len(images))
    repeated = [images[index] for index in np.arange(len(images)).repeat(counts)]
    expected = detection.compute_map(detection.rank_by_class(detection.match_detections(repeated)))
    rankings = detection.rank_by_class(detection.match_detections(images))
    assert detection.compute_map(rankings, counts.astype(float)) == pytest.approx(expected)


def test_detections_are_not_capped():
    boxes = make_box_row(500)
    metrics, _ = compute_single_class_metric(boxes, np.linspace(0.1, 1, 500), boxes)
    assert metrics == {"map_50": 1, "map": 1}


def test_score_threshold_balances_precision_and_recall():
    # By score: true, false, true, false, false and true positive.
    boxes, scores = make_box_row(9)[[0, 5, 1, 6, 7, 2]], [0.9, 0.8, 0.7, 0.5, 0.2, 0.1]
    _, matches = compute_single_class_metric(boxes, scores, make_box_row(3))
    assert detection.fit_score_threshold(matches) == pytest.approx(0.6)
    _, missed = compute_single_class_metric(make_box_row(0), [], make_box_row(3))
    assert detection.fit_score_threshold(matches, missed) == pytest.approx(0.05)


def test_no_detections_give_zero_and_no_threshold():
    metrics, matches = compute_single_class_metric(torch.zeros(0), [], make_box_row(2))
    assert metrics == {"map_50": 0, "map": 0}
    assert detection.fit_score_threshold(matches) is None


def test_no_ground_truth_gives_nan():
    metrics, _ = compute_single_class_metric(make_box_row(1), [0.5], torch.zeros(0))
    assert metrics["map"].isnan()
    assert MeanAveragePrecision()([], [])["map_50"].isnan()


def test_update_accepts_bfloat16_with_gradients():
    boxes = make_box_row(3).bfloat16().requires_grad_()
    assert compute_single_class_metric(boxes, [0.9, 0.8, 0.7], make_box_row(3))[0]["map"] == 1


def test_update_rejects_unequal_lengths():
    preds, targets = make_crowded_images(0)
    with pytest.raises(LeafspotError, match="preds has 12 images, but target has 2"):
        MeanAveragePrecision().update(preds, targets[:2])
    with pytest.raises(LeafspotError, match=r"6 boxes, 1 scores and 6 labels"):
        MeanAveragePrecision().update([preds[1] | {"scores": torch.ones(1)}], targets[1:2])
