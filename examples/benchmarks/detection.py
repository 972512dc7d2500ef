"""leafspot against torchvision's detectors, YOLO and DETR on VOC datasets, in equal training time.

Each run's metrics are cached in the output directory, so an interrupted benchmark resumes.
"""

import argparse
import copy
import itertools
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import detr_baseline
import lightning
import matplotlib.figure
import pandas as pd
import torch
import torchvision_baselines
import yolo_baseline
from lightning.pytorch.callbacks import LambdaCallback
from measurement import DEVICE, TRAINER_ARGUMENTS, WORKER_COUNT, measure_seconds, print_metrics

import leafspot
from leafspot._utils.files import write_atomically
from leafspot._utils.precision import get_fastest_precision


class TrainingRun:
    """A run's settings, its step count and, optionally, a snapshot after each quarter."""

    def __init__(self, seconds: float, seed: int, precision: str, take_snapshots: bool) -> None:
        self.seconds, self.seed, self.precision = seconds, seed, precision
        self.snapshot_times = [seconds * i / 4 for i in (1, 2, 3)] if take_snapshots else []
        self.step_count, self.snapshots = 0, []

    def start_timer(self) -> None:
        self.start_time = time.monotonic()

    def record_step(self, copy_model) -> None:
        self.step_count += 1
        if self.snapshot_times and time.monotonic() - self.start_time >= self.snapshot_times[0]:
            self.snapshots.append((self.snapshot_times.pop(0), copy_model()))

    def make_trainer(self, copy_model, **trainer_arguments) -> lightning.Trainer:
        return leafspot.make_trainer(
            max_time={"seconds": self.seconds},
            precision=self.precision,
            callbacks=LambdaCallback(
                on_train_start=lambda *_: self.start_timer(),
                on_train_batch_end=lambda *_: self.record_step(copy_model),
            ),
            **trainer_arguments,
            **TRAINER_ARGUMENTS,
        )


def train_leafspot(size: str, data, run: TrainingRun):
    """Train with the defaults. Validation and checkpoints count towards `run.seconds`."""
    model = leafspot.ImprovedFasterRCNN(data.class_names, size=size)
    with tempfile.TemporaryDirectory() as directory:
        run.make_trainer(lambda: copy.deepcopy(model), default_root_dir=directory).fit(model, data)
    return model.to(DEVICE)


def make_training_functions(yolo_weights: str) -> dict:
    """Return each model's training function and its fraction of the time limit."""
    return {
        "leafspot": (partial(train_leafspot, "default"), 1),
        "leafspot-half": (partial(train_leafspot, "default"), 0.5),
        "leafspot-fast": (partial(train_leafspot, "fast"), 1),
        "leafspot-accurate": (partial(train_leafspot, "accurate"), 1),
        "leafspot-large": (partial(train_leafspot, "large"), 1),
        "faster-rcnn": (partial(torchvision_baselines.train_detector, "Faster R-CNN"), 1),
        "retinanet": (partial(torchvision_baselines.train_detector, "RetinaNet"), 1),
        "ssd": (partial(torchvision_baselines.train_detector, "SSD"), 1),
        "yolo11n": (partial(yolo_baseline.train_detector, yolo_weights), 1),
        "detr": (detr_baseline.train_detector, 1),
    }


def measure_model(train, data, split: str, run: TrainingRun, checkpoint_path: Path) -> dict:
    lightning.seed_everything(run.seed, verbose=False)
    model = predict = train(data, run)
    # An explicit score_threshold saves the baselines a validation pass; mAP ignores it.
    options = {"score_threshold": 0.5}
    if is_leafspot := isinstance(model, leafspot.ImprovedFasterRCNN):
        model.save(checkpoint_path)
        options = {"precision": run.precision}
        predict = partial(model.predict, **options)
    evaluate = partial(leafspot.evaluate, data=data, split=split, **options)
    report, paths = evaluate(model), [sample.path for sample in data.samples(split)[:20]]
    _, detection_count, gt_count = report.scores.image_counts.sum(1)
    curve = [(seconds / 60, evaluate(m).raw_metrics["map_50"]) for seconds, m in run.snapshots]
    return {
        "steps": run.step_count,
        "map_50": report.raw_metrics["map_50"],
        "map": report.raw_metrics["map"],
        "count_ratio": detection_count / gt_count if is_leafspot else None,
        "predict_ms": 1e3 * measure_seconds(lambda: list(map(predict, paths))) / len(paths),
        "curve": curve and [*curve, (run.seconds / 60, report.raw_metrics["map_50"])],
    }


def summarise_runs(rows: list[dict], dataset_count: int) -> pd.DataFrame:
    """Return statistics over seeds for each dataset, and for the mean over the datasets."""
    runs = pd.DataFrame(rows).drop(columns="curve").set_index(["dataset", "model", "seed"])
    groups = (runs := runs.astype(float)).groupby(["model", "seed"], sort=False)
    means = groups.mean()[groups.size() == dataset_count]  # only seeds that ran on every dataset
    runs = pd.concat([runs, pd.concat({"mean": means}, names=["dataset"])])
    groups = runs.groupby(["dataset", "model"], sort=False)
    columns = {"seeds": groups.size(), "steps": groups["steps"].mean().round().astype(int)}
    for name in ("map_50", "map", "count_ratio", "predict_ms"):
        columns |= {name: groups[name].mean(), f"{name}_std": groups[name].std()}
    return pd.DataFrame(columns).loc[runs.index.unique("dataset")].round(3)


def plot_curves(rows: list[dict], output_directory: Path) -> None:
    """Save each dataset's mAP50 against training time, as a mean over seeds."""
    points = pd.DataFrame(
        [(row["dataset"], row["model"], *point) for row in rows for point in row["curve"]],
        columns=["dataset", "model", "minutes", "map_50"],
    )
    for dataset, dataset_points in points.groupby("dataset"):
        figure = matplotlib.figure.Figure((5.5, 3.4), layout="constrained")
        axes = figure.add_subplot(xlabel="Minutes of training", ylabel="mAP50")
        for name, model_points in dataset_points.groupby("model", sort=False):
            style = ".-" if name.startswith("leafspot") else ".--"
            axes.plot(model_points.groupby("minutes")["map_50"].mean(), style, label=name)
        axes.set(xlim=(0, None), ylim=(0, None))
        figure.legend(loc="outside right center", frameon=False)
        figure.savefig(output_directory / dataset / "accuracy_against_time.png", dpi=120)


def parse_arguments() -> argparse.Namespace:
    model_names = list(make_training_functions(""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each run")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds, from 0")
    parser.add_argument("--models", nargs="+", choices=model_names, default=model_names)
    parser.add_argument(
        "--precision",
        choices=["32-true", "bf16-mixed"],
        default="32-true" if DEVICE == "cpu" else get_fastest_precision(DEVICE),
        help="of training and prediction",
    )
    parser.add_argument("--curves", action="store_true", help="evaluate snapshots of new runs")
    parser.add_argument("--yolo", default="yolo11n.yaml", help="yolo11n.pt starts from COCO")
    parser.add_argument("--output", type=Path, default=Path("benchmark_output"))
    arguments = parser.parse_args()
    if len({root.resolve().name for root in arguments.roots}) < len(arguments.roots):
        parser.error("roots must have distinct directory names, which are the cache keys")
    return arguments


def main() -> None:
    arguments, rows = parse_arguments(), []
    output_directory = arguments.output / (
        f"{arguments.split}-{arguments.minutes:g}min-{DEVICE}-{arguments.precision}"
        f"-{torch.get_num_threads()}threads"
    )
    datasets, training_functions = {}, make_training_functions(arguments.yolo)
    for root in arguments.roots:
        dataset = root.resolve().name
        datasets[dataset] = data = leafspot.VOCDataModule(root, num_workers=WORKER_COUNT)
        (output_directory / dataset).mkdir(parents=True, exist_ok=True)
        print_metrics(dataset, **data.framing._asdict(), crop=data.crop)

    # Seed-major order: an interrupted benchmark has compared every model on its first seeds.
    for seed, dataset, name in itertools.product(
        range(arguments.seeds), datasets, training_functions
    ):
        model_key = Path(arguments.yolo).name if name == "yolo11n" else name
        cache_path = output_directory / dataset / f"{model_key}-seed{seed}.json"
        if name in arguments.models and not cache_path.exists():
            train, time_fraction = training_functions[name]
            seconds = 60 * arguments.minutes * time_fraction
            run = TrainingRun(seconds, seed, arguments.precision, arguments.curves)
            metrics = measure_model(
                train, datasets[dataset], arguments.split, run, cache_path.with_suffix(".ckpt")
            )
            with write_atomically(cache_path) as temporary_path:
                temporary_path.write_text(json.dumps(metrics))
            print_metrics(f"{dataset} {name} seed {seed}", **metrics)
        if cache_path.exists():
            key = {"dataset": dataset, "model": name, "seed": seed}
            rows.append(key | json.loads(cache_path.read_text()))
            table = summarise_runs(rows, len(datasets))
            leafspot.to_csv(table, output_directory / "detection.csv")
    print(table.to_string(na_rep=""))
    plot_curves(rows, output_directory)


if __name__ == "__main__":
    main()
