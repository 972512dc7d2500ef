"""mAP of 2,000 photos of 100 boxes each, beside pycocotools and torchmetrics, and a full report.

Times are CPU seconds.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import torch
import torchmetrics
from measurement import print_metrics
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from leafspot import Detections, MeanAveragePrecision, Report, Sample
from leafspot.evaluation.evaluators.base import EvaluatedSample
from leafspot.evaluation.evaluators.detection import DetectionEvaluator, compute_sample_overlaps

PHOTO_COUNT, BOX_COUNT, BATCH_SIZE = 2000, 100, 8
CLASS_NAMES, SIZE = ["blight", "mildew", "rust"], (1200, 1200)
COCO_STAT_INDICES = {"map": 0, "map_50": 1, "map_small": 3, "map_medium": 4, "map_large": 5}


def make_image() -> tuple[dict, dict]:
    """Return a random prediction and target."""
    corners, sizes = torch.rand(BOX_COUNT, 2) * 1000, 10 * 15 ** torch.rand(BOX_COUNT, 1)
    boxes = torch.cat([corners, corners + sizes], 1)
    target = {"boxes": boxes, "labels": torch.randint(len(CLASS_NAMES), (BOX_COUNT,))}
    offsets = (torch.randn(BOX_COUNT, 4) * 0.1).clamp(-0.4, 0.4) * sizes
    return target | {"boxes": boxes + offsets, "scores": torch.rand(BOX_COUNT)}, target


def compute_metric(metric: torchmetrics.Metric, images: list) -> dict:
    for batch in batched(images, BATCH_SIZE, strict=False):
        metric.update(*zip(*batch, strict=True))
    return metric.compute()


def make_report(images: list, path: Path) -> Report:
    samples = []
    for index, (prediction, target) in enumerate(images):
        boxes, labels = target["boxes"], target["labels"]
        sample = Sample(path, SIZE, boxes, labels, labels < 0, CLASS_NAMES)
        result = Detections(path, SIZE, CLASS_NAMES, **prediction)
        overlaps = compute_sample_overlaps(result, sample, range(len(CLASS_NAMES)))
        samples.append(EvaluatedSample(sample, index, index, result, (overlaps, 0.5)))
    return Report(DetectionEvaluator(samples, CLASS_NAMES), path.parent)


def convert_to_coco_rows(images: tuple[dict, ...]) -> list[dict]:
    rows = []
    for image_id, image in enumerate(images):
        columns = image["boxes"], image["labels"], image.get("scores", torch.ones(BOX_COUNT))
        for (x1, y1, x2, y2), label, score in zip(*(c.tolist() for c in columns), strict=True):
            rows.append(
                {"id": len(rows) + 1, "image_id": image_id, "category_id": label, "score": score}
                | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            )
    return rows


def make_coco_evaluator(images: list) -> COCOeval:
    predictions, targets = map(convert_to_coco_rows, zip(*images, strict=True))
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "annotations": targets,
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": label} for label in range(len(CLASS_NAMES))],
    }
    ground_truth.createIndex()
    return COCOeval(ground_truth, ground_truth.loadRes(predictions), "bbox")


def run_coco_evaluator(evaluator: COCOeval) -> dict:
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return {name: evaluator.stats[index] for name, index in COCO_STAT_INDICES.items()}


def measure_cpu_seconds(function: Callable[[], dict]) -> tuple[float, dict]:
    start_time = time.process_time()
    metrics = function()
    return time.process_time() - start_time, metrics


def main() -> None:
    torch.manual_seed(0)
    images = [make_image() for _ in range(PHOTO_COUNT)]
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        Image.new("RGB", SIZE, "green").save(path := Path(directory, "leaf.jpg"))
        evaluator = make_coco_evaluator(images)

        def save_report() -> dict:
            (report := make_report(images, path)).save(directory)
            return report.metrics

        functions = {
            "pycocotools": lambda: run_coco_evaluator(evaluator),
            "torchmetrics": lambda: compute_metric(
                torchmetrics.detection.MeanAveragePrecision(), images
            ),
            "MeanAveragePrecision(by_size=True)": lambda: compute_metric(
                MeanAveragePrecision(by_size=True), images
            ),
            "MeanAveragePrecision()": lambda: compute_metric(MeanAveragePrecision(), images),
            "Report.metrics": lambda: make_report(images, path).metrics,
            "Report.save": save_report,
        }
        measurements = {name: measure_cpu_seconds(function) for name, function in functions.items()}
    _, expected = measurements["pycocotools"]
    for name, (seconds, metrics) in measurements.items():
        errors = [abs(float(metrics[key]) - expected[key]) for key in expected if key in metrics]
        print_metrics(name, cpu_seconds=seconds, max_difference=float(max(errors)))


if __name__ == "__main__":
    main()
