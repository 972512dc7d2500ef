"""Training and prediction speed on a GPU, against torchvision's Faster R-CNN and YOLO11n."""

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise

import torch
import torchvision_baselines
import yolo_baseline
from lightning.pytorch.callbacks import LambdaCallback
from measurement import DEVICE, TRAINER_ARGUMENTS, measure_interleaved, print_metrics

import leafspot

WARM_UP_STEPS, YOLO_BATCH_SIZE = 20, 32


def measure_step_ms(model, data, step_count: int) -> float:
    """Return the mean time of a step of `fit`, with loading and the pauses between epochs."""
    times = []

    def record_time(trainer, *_) -> None:
        if trainer.global_step in (WARM_UP_STEPS, WARM_UP_STEPS + step_count):
            torch.get_device_module(DEVICE).synchronize()
            times.append(time.perf_counter())

    leafspot.make_trainer(
        max_steps=WARM_UP_STEPS + step_count,
        callbacks=LambdaCallback(on_train_batch_end=record_time),
        limit_val_batches=0,
        enable_checkpointing=False,
        logger=False,
        **TRAINER_ARGUMENTS,
    ).fit(model, data)
    ((start_time, end_time),) = pairwise(times)
    return 1e3 * (end_time - start_time) / step_count


def compare_training(root: str, batch_size: int, step_count: int, run_count: int) -> None:
    data = leafspot.VOCDataModule(root, batch_size=batch_size)
    network = partial(torchvision_baselines.make_faster_rcnn, len(data.class_names))
    builders = {
        "leafspot": lambda: leafspot.ImprovedFasterRCNN(data.class_names),
        "torchvision": lambda: torchvision_baselines.DetectorModule(network()),
    }
    runs = [
        {name: measure_step_ms(build(), data, step_count) for name, build in builders.items()}
        for _ in range(run_count)
    ]
    for name in builders:
        durations = [run[name] for run in runs]
        statistic = {
            "mean": statistics.mean(durations),
            "min": min(durations),
            "max": max(durations),
        }
        print_metrics(f"{name}, ms a step of {batch_size}", **statistic)


def compare_prediction(root: str, step_count: int) -> None:
    """YOLO is untrained, so it has no boxes to suppress, which is its fastest."""
    data = leafspot.VOCDataModule(root)
    directory, functions = data.samples()[0].path.parent, {}
    for size in ("default", "fast"):
        model = leafspot.ImprovedFasterRCNN(data.class_names, size=size)
        settings = {"enable_checkpointing": False, "logger": False} | TRAINER_ARGUMENTS
        leafspot.make_trainer(max_steps=step_count, **settings).fit(model, data)
        functions[size] = partial(model.to(DEVICE).predict, directory)
    functions["yolo11n"] = partial(
        yolo_baseline.import_ultralytics().YOLO("yolo11n.yaml").predict,
        str(directory),
        imgsz=data.framing.image_size,
        batch=YOLO_BATCH_SIZE,
        quantize=16 if DEVICE == "cuda" else None,
        device=DEVICE,
        verbose=False,
    )
    photo_count, durations = len(functions["fast"]()), measure_interleaved(functions, 3)
    print_metrics("ms a photo", **{k: 1e3 * value / photo_count for k, value in durations.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["train", "predict"])
    parser.add_argument("root", help="a VOC directory")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 32])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.benchmark == "predict":
        compare_prediction(arguments.root, arguments.steps)
    else:
        for batch_size in arguments.batch_sizes:
            compare_training(arguments.root, batch_size, arguments.steps, arguments.runs)


if __name__ == "__main__":
    main()
