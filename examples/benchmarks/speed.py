"""Prediction against YOLO11n, the tea recipe's network against torchvision's, and import time."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import yolo_baseline
from lightning.pytorch.utilities import move_data_to_device
from measurement import DEVICE, measure_interleaved, print_metrics
from torchvision.models.detection import fasterrcnn_resnet50_fpn

import leafspot
from leafspot._utils.precision import get_fastest_precision, make_autocast
from leafspot.structures import DetectionTarget

DEPENDENCIES = "torch, torchvision, lightning, timm"
PROPOSAL_COUNT, IMAGE_SIZE = 300, 512


def export_variants(model: leafspot.ImprovedFasterRCNN, data: leafspot.VOCDataModule) -> dict:
    with tempfile.TemporaryDirectory() as temporary_directory:
        export = partial(leafspot.export_onnx, model, Path(temporary_directory, "model.onnx"))
        models = {"onnx": leafspot.load_onnx(export())}
        calibration_paths = [sample.path for sample in data.samples("train")]
        try:
            models["onnx_int8"] = leafspot.load_onnx(export(int8_photos=calibration_paths))
        except leafspot.LeafspotError as error:  # int8 needs a ReLU backbone
            print(error)
    return models


def compare_with_yolo(arguments: argparse.Namespace) -> None:
    """YOLO is untrained, so it has no boxes to suppress, which is its fastest."""
    data = leafspot.VOCDataModule(arguments.root)
    paths = [sample.path for sample in data.samples("test")[:20]]
    for checkpoint in arguments.checkpoints:
        model = leafspot.load_model(checkpoint).to(DEVICE)
        models = {"torch": model} | (export_variants(model, data) if DEVICE == "cpu" else {})
        network = yolo_baseline.import_ultralytics().nn.tasks.DetectionModel(
            "yolo11n.yaml", nc=len(data.class_names), verbose=False
        )
        predictors = {
            "yolo11n": yolo_baseline.make_predictor(
                network, model.framing.image_size, min_score=0.25
            ),
            "torch_float32": partial(model.predict, precision="32-true"),
        } | {name: variant.predict for name, variant in models.items()}
        functions = {
            name: lambda predict=predict: list(map(predict, paths))
            for name, predict in predictors.items()
        }
        durations = measure_interleaved(functions)
        print_metrics(
            f"{checkpoint}, ms",
            **{name: 1e3 * seconds / len(paths) for name, seconds in durations.items()},
        )
        reports = {name: leafspot.evaluate(variant, data) for name, variant in models.items()}
        print_metrics(
            "test mAP50", **{name: report.metrics["map_50"] for name, report in reports.items()}
        )


def compare_with_torchvision(arguments: argparse.Namespace) -> None:
    """Both freeze the stem, keep as many proposals, and learn from all of them."""
    data_arguments = dict.fromkeys(("image_size", "window", "crop"), IMAGE_SIZE) | {"batch_size": 2}
    recipe = leafspot.recipes.tea_detector(
        arguments.root, data=data_arguments, sampled_regions=PROPOSAL_COUNT
    )
    leafspot_model, batch = recipe.model.to(DEVICE), next(iter(recipe.data.train_dataloader()))
    images, targets = move_data_to_device(batch, DEVICE)
    count_arguments = (
        "rpn_post_nms_top_n_train",
        "rpn_post_nms_top_n_test",
        "box_batch_size_per_image",
    )
    torchvision_model = fasterrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=len(leafspot_model.class_names) + 1,
        min_size=IMAGE_SIZE,
        max_size=IMAGE_SIZE,
        **dict.fromkeys(count_arguments, PROPOSAL_COUNT),
    ).to(DEVICE)
    torchvision_model.backbone.body.load_state_dict(leafspot_model.backbone.body.state_dict())
    for name in ("conv1", "bn1", "layer1"):
        torchvision_model.backbone.body[name].requires_grad_(False)
    one_based_targets = [target | {"labels": target["labels"] + 1} for target in targets]
    losses = {
        leafspot_model: lambda: leafspot_model.losses(
            images, list(map(DetectionTarget.from_dict, targets))
        ),
        torchvision_model: lambda: torchvision_model(images, one_based_targets),
    }
    optimizers = {model: torch.optim.Adam(model.parameters(), 1e-6) for model in losses}

    def run_training_step(model: torch.nn.Module, precision: str) -> None:
        model.train().zero_grad()
        with make_autocast(DEVICE, precision):
            loss = sum(losses[model]().values())
        loss.backward()
        optimizers[model].step()

    def run_inference(model: torch.nn.Module, precision: str) -> None:
        with torch.no_grad(), make_autocast(DEVICE, precision):
            model.eval()(images[:1])

    for function in (run_inference, run_training_step):
        runs = {
            f"{name}_{precision}": partial(function, model, precision)
            for name, model in {
                "leafspot": leafspot_model,
                "torchvision": torchvision_model,
            }.items()
            for precision in dict.fromkeys((get_fastest_precision(DEVICE), "32-true"))
        }
        print_metrics(
            f"{function.__name__}, seconds",
            **measure_interleaved(runs, 3 if DEVICE == "cpu" else 30),
        )


def measure_import_time(_: argparse.Namespace) -> None:
    script = f"import time, {DEPENDENCIES}; start = time.perf_counter(); "
    script += "from leafspot import ImprovedFasterRCNN; print(time.perf_counter() - start)"
    durations = sorted(
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)
    )
    print_metrics(f"after {DEPENDENCIES}", seconds=durations[1])


def main() -> None:
    benchmarks = {
        "yolo": compare_with_yolo,
        "tea": compare_with_torchvision,
        "import": measure_import_time,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("root", nargs="?", help="a VOC directory")
    parser.add_argument("checkpoints", nargs="*", help="of detectors trained on it")
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
