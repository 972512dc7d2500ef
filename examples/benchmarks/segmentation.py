"""Leaf masks against GrabCut and scikit-image, on a dataset of photos with masks."""

import argparse
import time

import cv2
import numpy as np
import torch
from measurement import measure_seconds, print_metrics
from skimage.segmentation import chan_vese

import leafspot
from leafspot.images.decoding import load_pixels
from leafspot.metrics.agreement import compute_mask_iou
from leafspot.ops.chan_vese import level_set
from leafspot.ops.crops import Crop, compute_mask_box


def segment_with_grabcut(pixels: np.ndarray, box: torch.Tensor) -> torch.Tensor:
    height, width = pixels.shape[:2]
    x1, y1, x2, y2 = box.int().tolist()
    x1, y1, x2, y2 = max(x1, 1), max(y1, 1), min(x2, width - 1), min(y2, height - 1)
    labels = np.zeros((height, width), np.uint8)  # GrabCut needs a border of background
    cv2.grabCut(pixels, labels, (x1, y1, x2 - x1, y2 - y1), None, None, 5, cv2.GC_INIT_WITH_RECT)
    return torch.from_numpy(labels % 2 == 1)


def make_initial_level_set(shape: tuple[int, int]) -> np.ndarray:
    y, x = np.indices(shape) - (np.reshape(shape, (2, 1, 1)) - 1) / 2
    return 1 - np.hypot(y, x) / (np.hypot(*shape) / 3)


def segment_with_scikit_image(pixels: np.ndarray, box: torch.Tensor) -> torch.Tensor:
    """Run its Chan-Vese with the default settings, from the published circle."""
    mask = torch.zeros(pixels.shape[:2], dtype=torch.bool)
    crop = Crop.from_box(box.tolist(), mask.shape)
    grey = crop.extract(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) / 255)
    crop.extract(mask).copy_(
        torch.from_numpy(chan_vese(grey, init_level_set=make_initial_level_set(grey.shape)))
    )
    return mask


def compare_masks(data: leafspot.MaskDataModule, split: str, image_size: int) -> None:
    """Run each method on the same images, one at a time, and score it at `image_size`."""
    segmenter, grey_segmenter = leafspot.ChanVeseSegmenter(), leafspot.ChanVeseSegmenter("grey")
    methods = {
        "leafspot, from the box": segmenter.segment,
        "leafspot, no box": lambda pixels, _: segmenter.segment(pixels),
        "leafspot grey, from the box": grey_segmenter.segment,
        "GrabCut, from the box": segment_with_grabcut,
        "scikit-image, from the box": segment_with_scikit_image,
    }
    rows = {name: [] for name in methods}
    for sample in data.samples(split):
        pixels = load_pixels(sample.path, image_size)[0]
        gt_mask = data.masks_of(sample, pixels.shape[1::-1])[0]
        box = compute_mask_box(gt_mask)
        for name, method in methods.items():
            start_time = time.perf_counter()
            mask = method(pixels, box)
            rows[name].append(
                (compute_mask_iou(mask, gt_mask), 1e3 * (time.perf_counter() - start_time))
            )
    for name, values in rows.items():
        iou, milliseconds = np.mean(values, 0).tolist()
        print_metrics(f"{image_size} px, {name}", iou=iou, ms=milliseconds)


def compare_published_form(paths: list, mu: float) -> None:
    """Use equal energy, initial contour and time step, at 512 x 512."""
    # scikit-image scales grey to [0, 1], which `weight` compensates.
    rows, segmenter = [], leafspot.ChanVeseSegmenter("grey", mu=mu)
    for path in paths:
        pixels = cv2.resize(load_pixels(path)[0], (512, 512), interpolation=cv2.INTER_AREA)
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(float)
        weight, initial_phi = float(np.ptp(grey)) ** 2, make_initial_level_set(grey.shape)

        def run_reference(
            steps: int, grey=grey, weight=weight, initial_phi=initial_phi
        ) -> torch.Tensor:
            settings = {"dt": 0.1, "max_num_iter": steps, "init_level_set": initial_phi}
            return torch.from_numpy(chan_vese(grey, mu, weight, weight, **settings))

        start_time = time.perf_counter()
        reference_mask = run_reference(800)
        reference_seconds = time.perf_counter() - start_time
        min_steps = next(
            n
            for n in (*(2**k for k in range(10)), 800)
            if compute_mask_iou(run_reference(n), reference_mask) > 0.99
        )
        # The segmenter would also fill the leaf's holes, which scikit-image does not.
        mask = level_set.evolve_level_set(torch.from_numpy(grey).float()[None], mu, 0, 0.1, 800)[0]
        rows.append(
            (
                max(
                    compute_mask_iou(mask, reference_mask), compute_mask_iou(mask, ~reference_mask)
                ),
                measure_seconds(lambda pixels=pixels: segmenter.segment(pixels), 5),
                reference_seconds,
                measure_seconds(lambda min_steps=min_steps: run_reference(min_steps)),
            )
        )
    iou, leafspot_seconds, reference_seconds, min_reference_seconds = np.mean(rows, 0).tolist()
    ratios = {
        "ratio": reference_seconds / leafspot_seconds,
        "ratio_at_min_steps": min_reference_seconds / leafspot_seconds,
    }
    print_metrics(
        f"published form, mu={mu:g}",
        agreement=iou,
        ms=leafspot_seconds * 1e3,
        scikit_s=reference_seconds,
        **ratios,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--split", default="test")
    parser.add_argument(
        "--image-size", type=int, default=256, help="the long side, for all methods"
    )
    parser.add_argument("--published", action="store_true", help="time the grey form at 512 px")
    arguments = parser.parse_args()
    data = leafspot.MaskDataModule(arguments.root)
    if arguments.published:
        compare_published_form([sample.path for sample in data.samples(arguments.split)[:4]], mu=1)
        return
    compare_masks(data, arguments.split, arguments.image_size)
    for data.with_boxes in (True, False):
        metrics = leafspot.evaluate(leafspot.ChanVeseSegmenter(), data, arguments.split).metrics
        print_metrics(f"full size, leafspot, with_boxes={data.with_boxes}", **metrics)


if __name__ == "__main__":
    main()
