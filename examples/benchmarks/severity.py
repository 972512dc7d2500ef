"""Percent severity from a trained detector, against a hue threshold, on a dataset with masks."""

import argparse

import cv2
import numpy as np
from measurement import print_metrics

import leafspot
from leafspot.images.decoding import load_pixels
from leafspot.metrics.agreement import compute_area_percent

SEGMENTER = leafspot.ChanVeseSegmenter()


def compute_cumulative_hue_percent(path) -> np.ndarray:
    """Return the percent of the leaf, as `SEGMENTER` masks it, at or below each hue."""
    pixels = load_pixels(path, 1024)[0]
    hues = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[..., 0][SEGMENTER.segment(pixels)]
    return 100 * np.bincount((hues.astype(int) + 30) % 180, minlength=180).cumsum() / len(hues)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("detector", help="a checkpoint, trained on the dataset's boxes")
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    data = leafspot.MaskDataModule(arguments.root)
    errors = [
        abs(
            compute_cumulative_hue_percent(sample.path)
            - compute_area_percent(*data.masks_of(sample)[::-1])
        )
        for sample in data.samples("val")
    ]
    hue_threshold = np.mean(errors, 0).argmin()
    detector = leafspot.ImprovedFasterRCNN.load_from_checkpoint(arguments.detector)
    for name, model in {
        "leafspot": leafspot.SeverityEstimator(detector),
        "hue threshold": lambda path: compute_cumulative_hue_percent(path)[hue_threshold],
    }.items():
        report = leafspot.evaluate(model, data, arguments.split)
        print_metrics(name, **report.metrics, concordance_interval=report.intervals["concordance"])


if __name__ == "__main__":
    main()
