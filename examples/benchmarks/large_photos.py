"""Default tiling against resizing to 640, on synthetic 3472 x 3472 photos."""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
from measurement import CPU_TRAINER_ARGUMENTS, print_metrics

import leafspot
from leafspot.ops.boxes import compute_box_areas, compute_iou


def compute_recalls(model, samples) -> dict[str, float]:
    """Match at the model's threshold and IoU 0.5. Small lesions are under 32 pixels."""
    matches, count_errors = [], []
    for sample, detections in zip(samples, model.predict([s.path for s in samples]), strict=True):
        iou = compute_iou(sample.boxes[:, None], detections.boxes) * (
            sample.labels[:, None] == detections.labels
        )
        matches.append((iou >= 0.5).any(1))
        if len(sample.boxes):
            count_errors.append(abs(len(detections) / len(sample.boxes) - 1))
    is_matched = torch.cat(matches).float()
    box_sizes = compute_box_areas(torch.cat([s.boxes for s in samples])).sqrt()
    return {
        "small_recall": float(is_matched[box_sizes < 32].mean()),
        "large_recall": float(is_matched[box_sizes > 96].mean()),
        "median_count_error": float(torch.tensor(count_errors).quantile(0.5)),
        "small": int((box_sizes < 32).sum()),
        "large": int((box_sizes > 96).sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of training, for each model")
    parser.add_argument("--seed", type=int, default=0, help="of the synthetic leaves")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = leafspot.make_synthetic_leaves(
            Path(temporary_directory, "leaves"),
            50,
            size=3472,
            spots=80,
            spot_sides=(10, 24),
            seed=arguments.seed,
        )
        for name, options in (("default", {}), ("resized to 640", {"image_size": 640})):
            lightning.seed_everything(0, verbose=False)
            data = leafspot.VOCDataModule(root, split=(0.64, 0.08, 0.28), **options)
            model = leafspot.ImprovedFasterRCNN(data.class_names)
            trainer = leafspot.make_trainer(
                max_steps=arguments.steps,
                val_check_interval=arguments.steps,
                check_val_every_n_epoch=None,
                default_root_dir=temporary_directory,
                **CPU_TRAINER_ARGUMENTS,
            )
            trainer.fit(model, data)
            print_metrics(
                name, **data.framing._asdict(), **compute_recalls(model, data.samples("test"))
            )


if __name__ == "__main__":
    main()
