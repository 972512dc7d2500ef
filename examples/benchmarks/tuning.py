"""Compare detector settings at a fixed number of steps, over several seeds and VOC datasets.

A variant is JSON, such as '{"data": {"image_size": 384}, "model": {"size": "fast"}}'.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import lightning
import pandas as pd
from measurement import TRAINER_ARGUMENTS, print_metrics

import leafspot


def measure_variant(root: Path, variant: dict, seed: int, step_count: int) -> dict[str, float]:
    """Return the training time, and the mAP50 of the final weights on both held-out splits."""
    lightning.seed_everything(seed, verbose=False)
    data = leafspot.VOCDataModule(root, **variant.get("data", {}))
    model = leafspot.ImprovedFasterRCNN(data.class_names, **variant.get("model", {}))
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        leafspot.make_trainer(
            max_steps=step_count,
            check_val_every_n_epoch=step_count,  # only the final weights are validated
            default_root_dir=directory,
            **TRAINER_ARGUMENTS,
        ).fit(model, data)
    return {"seconds": time.perf_counter() - start_time} | {
        split: leafspot.evaluate(model, data, split).raw_metrics["map_50"]
        for split in ("val", "test")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path)
    parser.add_argument("--variants", nargs="+", default=["{}"])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for root, variant, seed in itertools.product(
        arguments.roots, arguments.variants, range(arguments.seeds)
    ):
        metrics = measure_variant(root, json.loads(variant), seed, arguments.steps)
        print_metrics(f"{root.name} {variant} seed {seed}", **metrics)
        rows.append({"dataset": root.name, "variant": variant} | metrics)
    groups = pd.DataFrame(rows).groupby(["variant", "dataset"])
    print(groups.agg(["mean", "std"]).round(3))
    print("Mean over datasets; decide by val:", groups.mean().groupby("variant").mean(), sep="\n")


if __name__ == "__main__":
    main()
