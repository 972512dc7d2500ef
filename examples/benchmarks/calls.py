"""Time every public call that scales with its input, at a typical size and at ten times that."""

import gc
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from measurement import CPU_TRAINER_ARGUMENTS, measure_seconds, print_metrics
from PIL import Image

import leafspot

PHOTO_COUNT, PREDICTION_COUNT, LEAF_COUNT, LOGIT_COUNT = 100, 10, 10_000, 100_000


def make_data_calls(temporary_directory: Path, scale: int, state: dict) -> dict[str, Callable]:
    root = temporary_directory / "voc"
    calls = {
        "make_synthetic_leaves": lambda: leafspot.make_synthetic_leaves(root, PHOTO_COUNT * scale),
        "VOCDataModule": lambda: state.update(data=leafspot.VOCDataModule(root)),
    }
    for name in ("audit", "plot", "crops", "photo_labels", "folds", "suggest_anchors"):
        calls[name] = lambda name=name: getattr(state["data"], name)()
    for prefix in ("COCO", "YOLO", "LabelMe"):
        format, class_name = prefix.lower(), f"{prefix}DataModule"
        directory = temporary_directory / format
        calls[f"write, {format}"] = lambda path=directory: state["data"].write(path, path.name)
        calls[class_name] = partial(getattr(leafspot, class_name), directory)
    return calls


def make_model_calls(temporary_directory: Path, scale: int, data, detector) -> dict[str, Callable]:
    paths = [sample.path for sample in data.samples()[: PREDICTION_COUNT * scale]]
    classifier, segmenter = leafspot.TransferClassifier(["a", "b"]), leafspot.ChanVeseSegmenter()
    locator = leafspot.LeafLocator(score_threshold=0)
    models = [detector, classifier, leafspot.CompactClassifier(["a", "b"]), locator, segmenter]
    models += [leafspot.FieldDiagnoser(locator, segmenter, classifier)]
    models += [leafspot.SeverityEstimator(detector)]
    large_image = Image.open(paths[0]).resize((round(1100 * scale**0.5),) * 2)
    detections, report = detector.predict(paths), leafspot.evaluate(detector, data)
    crops = data.crops()

    def make_classifier() -> leafspot.CompactClassifier:
        return leafspot.CompactClassifier(crops.class_names)

    return {
        **{f"{type(m).__name__}.predict": lambda m=m: m.predict(paths) for m in models},
        "segment, by pixels": lambda: segmenter.segment(large_image),
        "severity, by pixels": lambda: models[-1].predict(large_image),
        "to_csv": lambda: leafspot.to_csv(detections, temporary_directory / "detections.csv"),
        "write_labels": lambda: leafspot.write_labels(
            detections, temporary_directory / "labels", "voc"
        ),
        "predict_to_csv": lambda: leafspot.predict_to_csv(
            detector, paths, temporary_directory / "all.csv"
        ),
        "evaluate": lambda: leafspot.evaluate(detector, data).metrics,
        "Report.save": lambda: report.save(temporary_directory / "report"),
        "compare": lambda: leafspot.compare([report, report]),
        "cross_validate": lambda: leafspot.cross_validate(
            make_classifier, crops, 2, max_epochs=1, **CPU_TRAINER_ARGUMENTS
        ),
    }


def make_numeric_calls(scale: int) -> dict[str, Callable]:
    rng, count = np.random.default_rng(0), LEAF_COUNT * scale
    leaves = pd.DataFrame({"percent": rng.uniform(0, 100, count)})
    leaves["plot"], leaves["date"] = rng.integers(0, [[count // 100], [5]], (2, count))
    logits = torch.randn(LOGIT_COUNT * scale, requires_grad=True)
    targets = torch.rand_like(logits) * (torch.rand_like(logits) < 0.002)
    return {
        "grade": lambda: leafspot.grade(leaves["percent"], [0, 10, 100]),
        "summarise": lambda: leafspot.summarise(leaves, ["plot", "date"], scale=[0, 10, 100]),
        "audpc": lambda: leafspot.audpc(leaves, "plot"),
        "RankSortLoss": lambda: leafspot.RankSortLoss()(logits, targets).backward(),
    }


def time_calls(scale: int, state: dict) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory_name:
        temporary_directory = Path(directory_name)
        durations = {
            name: measure_seconds(call)
            for name, call in make_data_calls(temporary_directory, scale, state).items()
        }
        if "detector" not in state:
            state["detector"] = leafspot.ImprovedFasterRCNN(state["data"].class_names)
            trainer = leafspot.make_trainer(
                max_epochs=4, default_root_dir=temporary_directory, **CPU_TRAINER_ARGUMENTS
            )
            trainer.fit(state["detector"], state["data"])
        calls = make_model_calls(temporary_directory, scale, state["data"], state["detector"])
        calls |= make_numeric_calls(scale)
        return durations | {name: measure_seconds(call) for name, call in calls.items()}


def main() -> None:
    warnings.simplefilter("ignore", leafspot.DataWarning)
    warnings.filterwarnings("ignore", ".* has untrained weights")
    gc.disable()  # one collection over torch's objects takes longer than many of these calls
    state = {}
    _, baseline, tenfold = (time_calls(scale, state) for scale in (1, 1, 10))  # the first warms up
    for name in baseline:
        print_metrics(
            name,
            seconds=baseline[name],
            tenfold=tenfold[name],
            growth=tenfold[name] / baseline[name],
        )


if __name__ == "__main__":
    main()
