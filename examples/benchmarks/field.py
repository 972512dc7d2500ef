"""A locator and a classifier trained on plain backgrounds only, tested in the field."""

import argparse
import tempfile
from pathlib import Path

import lightning
from measurement import CPU_TRAINER_ARGUMENTS, print_metrics

import leafspot

BACKBONE = "vit_small_patch14_dinov2.lvd142m"


def fit_model(model, data, **trainer_arguments) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        leafspot.make_trainer(
            default_root_dir=temporary_directory, **trainer_arguments, **CPU_TRAINER_ARGUMENTS
        ).fit(model, data)


def benchmark_locator(arguments: argparse.Namespace) -> None:
    locator, segmenter = leafspot.LeafLocator(), leafspot.ChanVeseSegmenter()
    fit_model(locator, leafspot.PlainLeavesDataModule(arguments.plain), max_steps=arguments.steps)
    locator.save(arguments.locator)
    field_data = leafspot.MaskDataModule(arguments.field)
    for name, model in {
        "whole frame": leafspot.FieldDiagnoser(),
        "locator": locator,
        "locator and segmenter": leafspot.FieldDiagnoser(locator, segmenter),
    }.items():
        print_metrics(name, **leafspot.evaluate(model, field_data, arguments.split).metrics)


def benchmark_diagnosis(arguments: argparse.Namespace) -> None:
    locator = leafspot.LeafLocator.load_from_checkpoint(arguments.locator)
    segmenter = leafspot.ChanVeseSegmenter()
    fraction = arguments.fraction
    plain_data = leafspot.ImageFolderDataModule(
        arguments.plain, split=(0.9 * fraction, 0.1 * fraction, 1 - fraction)
    )
    field_data = leafspot.ImageFolderDataModule(arguments.field, split=(0, 0, 1))
    reports = {}
    for name, stages in {
        "neither": (None, None),
        "locator": (locator, None),
        "segmenter": (None, segmenter),
        "both": (locator, segmenter),
    }.items():
        lightning.seed_everything(0, verbose=False)
        classifier = leafspot.TransferClassifier(
            plain_data.class_names, backbone=arguments.backbone, image_size=224, views=4
        )
        model = leafspot.FieldDiagnoser(*stages, classifier)
        fit_model(model, plain_data)
        reports_by_parity = leafspot.evaluate(model, field_data).by(get_file_number_parity)
        reports[name] = reports_by_parity["odd"]
        for parity, report in reports_by_parity.items():
            print_metrics(f"{name}, {parity} files", **report.metrics)
    print(leafspot.compare(reports))


def get_file_number_parity(path: Path) -> str:
    """Return "even" for the tuning photos and "odd" for the reported ones."""
    return "odd" if int("0" + "".join(filter(str.isdigit, path.stem))) % 2 else "even"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["locate", "diagnose"])
    parser.add_argument("plain", help="plain-background photos; in class directories to diagnose")
    parser.add_argument(
        "field", help="field photos with masks, or in class directories to diagnose"
    )
    parser.add_argument("--locator", default="locator.ckpt", help="written by locate")
    parser.add_argument("--steps", type=int, default=600, help="of the locator's training")
    parser.add_argument("--split", default="test")
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument(
        "--share", dest="fraction", type=float, default=1, help="of the plain photos to train on"
    )
    arguments = parser.parse_args()
    lightning.seed_everything(0, verbose=False)
    (benchmark_locator if arguments.benchmark == "locate" else benchmark_diagnosis)(arguments)


if __name__ == "__main__":
    main()
