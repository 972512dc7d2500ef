"""Train a detector or a classifier on a dataset, and write the model and its report."""

import argparse
from pathlib import Path

from lightning import seed_everything

import leafspot

DATAMODULE_NAMES = {
    "voc": "VOCDataModule",
    "coco": "COCODataModule",
    "yolo": "YOLODataModule",
    "labelme": "LabelMeDataModule",
    "classes": "ImageFolderDataModule",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the directory of labelled photos")
    parser.add_argument("--format", choices=DATAMODULE_NAMES, default="voc")
    parser.add_argument("--size", choices=["fast", "default", "accurate"], default="default")
    parser.add_argument("--minutes", type=float, help="of training, instead of 30 epochs")
    parser.add_argument("--resume", help="the last.ckpt of an interrupted run")
    parser.add_argument("--output", type=Path, default=Path(), help="the parent of lightning_logs")
    arguments = parser.parse_args()
    seed_everything(0, verbose=False)

    data = getattr(leafspot, DATAMODULE_NAMES[arguments.format])(arguments.root)
    print(data.audit())
    if arguments.format == "classes":
        model = leafspot.TransferClassifier(data.class_names)
    else:
        model = leafspot.ImprovedFasterRCNN(data.class_names, size=arguments.size)
    limit_arguments = {"max_time": {"minutes": arguments.minutes}} if arguments.minutes else {}
    trainer = leafspot.make_trainer(default_root_dir=arguments.output, **limit_arguments)
    trainer.fit(model, data, ckpt_path=arguments.resume)

    run_directory, split = Path(trainer.log_dir), "test" if data.samples("test") else "val"
    model.save(run_directory / "model.ckpt")
    report = leafspot.evaluate(model, data, split)
    report.save(run_directory / "report")
    print(f"On the {split} split:\n{report}\nThe model and its report are in {run_directory}")


if __name__ == "__main__":
    try:
        main()
    except (leafspot.LeafspotError, FileNotFoundError) as error:
        raise SystemExit(error) from None
