"""Choose the scale, the crop size and the anchors from the boxes."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from leafspot.ops.boxes import compute_box_sizes
from leafspot.structures import Framing, Sample

_SMALL_BOX_QUANTILE, _MIN_BOX_SIZE = 0.1, 9  # this fraction may be smaller than this many pixels
_MIN_CLASS_BOX_COUNT = 5  # fewer may be labelling errors, and determine no size
_MIN_IMAGE_SIZE = 352
# Enlarging adds no detail, but brings tiny lesions up to the size of the finest anchors.
_MIN_ENLARGEMENT, _MAX_ENLARGEMENT = 1.25, 2
_MAX_ENLARGED_SIZE = 512
_MIN_CROP_SIZE = 256
_MAX_UNTILED_AREA = 768 * 768  # up to this, one pass is cheaper than overlapping tiles
_TILE_SIZE = 512


class BoxStatistics:
    """The sizes of a dataset's boxes, as fractions of their photos' longer sides."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.photo_sizes = np.array([sample.size for sample in samples])
        long_sides = self.photo_sizes.max(1).repeat([len(sample.boxes) for sample in samples])
        is_counted = ~torch.cat([sample.difficult for sample in samples]).numpy()
        sizes = compute_box_sizes(torch.cat([sample.boxes for sample in samples])).numpy()
        self.sizes = (sizes / long_sides[:, None])[is_counted]
        self.labels = torch.cat([sample.labels for sample in samples]).numpy()[is_counted]

    def choose_framing(self, image_size: int | None, window: int | None) -> Framing:
        """Return the smallest scale that resolves small boxes. Only small photos are enlarged."""
        if image_size is None:
            native_size = max(round(np.median(self.photo_sizes.max(1))), 64)
            sizes, required_size = np.sqrt(self.sizes.prod(1)), 0.0
            if len(sizes):  # a rare class of tiny lesions must be resolved too
                quantile = float(np.quantile(sizes, _SMALL_BOX_QUANTILE, method="higher"))
                medians = self._compute_class_quantiles(sizes, 0.5)
                required_size = _MIN_BOX_SIZE / min([quantile, *medians])
            image_size = min(_round_up_to_stride(max(required_size, _MIN_IMAGE_SIZE)), native_size)
            if required_size >= _MIN_ENLARGEMENT * native_size:
                max_size = min(_MAX_ENLARGEMENT * native_size, _MAX_ENLARGED_SIZE)
                image_size = max(min(_round_up_to_stride(required_size), max_size), native_size)
        area = np.median(self.photo_sizes.min(1) / self.photo_sizes.max(1)) * image_size**2
        return Framing(
            image_size, window or (image_size if area <= _MAX_UNTILED_AREA else _TILE_SIZE)
        )

    def choose_crop_size(self, framing: Framing) -> int:
        """Return the smallest side of a training view that holds every class's large boxes.

        Many small steps on varied crops converge sooner than a few on whole photos.
        """
        quantiles = self._compute_class_quantiles(self.sizes.max(1) * min(framing), 0.95)
        size = max(1.5 * max(quantiles, default=0), _MIN_CROP_SIZE)
        return min(_round_up_to_stride(size), framing.window)

    def choose_anchors(self, framing: Framing, count: int) -> dict[str, list[float]]:
        """Return sizes in geometric steps across the boxes' range, and ratios that span 80%."""
        width, height = (self.sizes * framing.image_size).clip(max=framing.window).T
        low, high = np.quantile(np.sqrt(width * height), [0.05, 0.98]).clip(min=4)
        ratio = round(float(np.quantile(np.maximum(width / height, height / width), 0.8)), 1)
        return {
            "anchor_sizes": np.unique(np.geomspace(low, high, count).round()).tolist(),
            "anchor_ratios": [round(1 / ratio, 2), 1.0, ratio] if ratio > 1.2 else [1.0],
        }

    def _compute_class_quantiles(self, values: np.ndarray, quantile: float) -> list[float]:
        labels, counts = np.unique(self.labels, return_counts=True)
        labels = labels[counts >= min(_MIN_CLASS_BOX_COUNT, int(counts.max(initial=0)))]
        return [float(np.quantile(values[self.labels == label], quantile)) for label in labels]


def _round_up_to_stride(size: float) -> int:
    return 32 * math.ceil(size / 32)
