"""The dataset of masks. An item is a float (3, H, W) image and a dict of bool (H, W) masks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from leafspot.data.datasets.augmentation import Augmenter, make_rng
from leafspot.data.datasets.base import ImageCache, ImageDataset
from leafspot.data.datasets.detection import Item
from leafspot.images.conversion import Pixels, Size, fit_size, to_float, to_tensor
from leafspot.ops.crops import compute_mask_box
from leafspot.structures import DatasetInfo, Sample


def rasterise_label_map(sample: Sample, size: Size) -> np.ndarray:
    """Return the label map of a sample's polygons and RLE masks. The leaf fills the photo."""
    masks = sample.rasterise_masks(size, by_class=True).numpy()
    return np.where(masks.any(0), masks.argmax(0) + 2, 1).astype(np.uint8)


class MaskDataset(ImageDataset[Item]):
    """Photos with label maps, which the cache holds as a fourth channel.

    `load_label_map(sample, size)` returns a uint8 (H, W) array: 0 for background, 1 for healthy
    leaf, and 2 + the label for lesions.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        info: DatasetInfo,
        cache_bytes: float,
        augmenter: Augmenter | None,
        max_long_side: int,
        load_label_map: Callable[[Sample, Size], np.ndarray] = rasterise_label_map,
        with_boxes: bool = False,
    ) -> None:
        sizes = [fit_size(sample.size, max_long_side, enlarge=False) for sample in samples]
        super().__init__(samples, info, ImageCache(sizes, cache_bytes, channel_count=4), augmenter)
        self.load_label_map, self.with_boxes = load_label_map, with_boxes

    def decode_image(self, image_index: int) -> Pixels:
        label_map = self.load_label_map(self.samples[image_index], self.cache.sizes[image_index])
        return np.dstack([super().decode_image(image_index), label_map])

    def make_item(self, image_index: int, pixels: Pixels) -> Item:
        pixels, label_map = pixels[..., :3].copy(), pixels[..., 3].copy()
        if self.augmenter:
            pixels, label_map = self.augmenter.transform_with_mask(pixels, label_map, make_rng())
        target = {"mask": torch.tensor(label_map > 0), "lesions": torch.tensor(label_map > 1)}
        if self.with_boxes and (box := compute_mask_box(target["mask"])) is not None:
            target["box"] = box
        return to_float(to_tensor(pixels)), target
