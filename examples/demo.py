"""Train a detector for two minutes, evaluate it, and save plots of its detections."""

import argparse
import tempfile
from pathlib import Path

from lightning import seed_everything

import leafspot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a VOC directory; by default, synthetic leaves")
    parser.add_argument("--minutes", type=float, default=2, help="of training")
    parser.add_argument("--output", type=Path, default=Path("demo_output"))
    arguments = parser.parse_args()
    seed_everything(0, verbose=False)

    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.data is None:
            print("Using synthetic leaves. Their metrics do not transfer to real ones.")
        data = leafspot.VOCDataModule(
            arguments.data or leafspot.make_synthetic_leaves(temporary_directory)
        )
        print(data.audit())

        model = leafspot.ImprovedFasterRCNN(data.class_names)
        trainer = leafspot.make_trainer(
            max_time={"minutes": arguments.minutes}, default_root_dir=arguments.output
        )
        trainer.fit(model, data)
        checkpoint = Path(trainer.checkpoint_callback.best_model_path)
        model = leafspot.ImprovedFasterRCNN.load_from_checkpoint(checkpoint)

        run_directory = checkpoint.parent.parent
        split = "test" if data.samples("test") else "val"
        report = leafspot.evaluate(model, data, split)
        report.save(run_directory / "report")
        print(f"On the {split} split:\n{report}")
        (run_directory / "pictures").mkdir()
        photos = [sample.path for sample in data.samples(split)[:12]]
        for index, detections in enumerate(model.predict(photos)):
            detections.plot().save(
                run_directory / "pictures" / f"{index:02}_{detections.path.stem}.jpg"
            )
    print(f"The checkpoints, report and plots are in {run_directory}")


if __name__ == "__main__":
    try:
        main()
    except leafspot.LeafspotError as error:
        raise SystemExit(error) from None
