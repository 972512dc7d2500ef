"""Datasets of boxes. An item is a float (3, H, W) image and a torchvision target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from leafspot._utils.text import hash_names
from leafspot.data.datasets.augmentation import Augmenter, make_rng, sample_window
from leafspot.data.datasets.base import ImageCache, ImageDataset
from leafspot.data.synthetic.collage import make_background, make_collage
from leafspot.images.conversion import Pixels, Size, fit_size, to_float, to_tensor
from leafspot.images.decoding import Photo, open_photo
from leafspot.ops.boxes import rescale_boxes
from leafspot.ops.tiling import compute_pass_sizes
from leafspot.structures import DatasetInfo, PackedBatch, Sample

type Item = tuple[Tensor, dict[str, Tensor]]
type Batch = tuple[list[Tensor], list[dict[str, Tensor]]]

_MAX_WINDOW_COUNT = 3  # of one photo at one scale in an epoch
_MIN_VISIBLE_FRACTION = 0.3  # a box with less of its area in the window is ignored
_MIN_COARSE_BOX_SIZE = 5  # pixels; smaller boxes are left to a finer scale
_BACKGROUND_COUNT = 200
_COLLAGE_COUNTS = {"train": 512, "val": 64}  # in an epoch


class DetectionDataset(ImageDataset[Item]):
    """Each photo whole, at the longer side `info.framing.image_size`."""

    def __init__(self, samples: Sequence[Sample], info: DatasetInfo, cache_bytes: float) -> None:
        assert info.framing
        sizes = [fit_size(sample.size, info.framing.image_size) for sample in samples]
        super().__init__(samples, info, ImageCache(sizes, cache_bytes), None)

    def make_item(self, image_index: int, pixels: Pixels) -> Item:
        sample = self.samples[image_index]
        return to_float(to_tensor(pixels)), {
            "boxes": rescale_boxes(sample.boxes, sample.size, self.cache.sizes[image_index]),
            "labels": sample.labels.clone(),
            "iscrowd": sample.difficult.clone(),
            "image_id": torch.tensor(image_index),
        }


class WindowDataset(ImageDataset[Item]):
    """Random training windows, at each scale that prediction uses.

    `samples` holds each photo once for every scale, and `info.samples` holds it once. With a
    `size_divisor` the images are uint8, for `collate_packed`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        info: DatasetInfo,
        cache_bytes: float,
        augmenter: Augmenter | None,
        window_size: int,
        zoom: float,
        size_divisor: int | None,
    ) -> None:
        assert info.framing
        long_sides = compute_pass_sizes(*info.framing)
        sizes = [fit_size(sample.size, long_side) for sample in samples for long_side in long_sides]
        super().__init__(
            [sample for sample in samples for _ in long_sides],
            replace(info, samples=samples),
            ImageCache(sizes, cache_bytes),
            augmenter,
        )
        self.framing, self.window_size, self.zoom = info.framing, window_size, zoom
        self.size_divisor = size_divisor
        self.class_hashes = torch.tensor(hash_names(info.class_names))
        # Every scale gets as many windows, or the few large lesions would be under-trained.
        window_count = min(math.ceil(info.framing.image_size / window_size), _MAX_WINDOW_COUNT)
        self.image_indices = [index for index in range(len(sizes)) for _ in range(window_count)]

    def make_item(self, image_index: int, pixels: Pixels) -> Item:
        sample, size, rng = self.samples[image_index], self.cache.sizes[image_index], make_rng()
        boxes = rescale_boxes(sample.boxes, sample.size, size).numpy()
        min_size = _MIN_COARSE_BOX_SIZE if max(size) < self.framing.image_size else 0
        indices = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).max(1) >= min_size)
        window = (min(size[0], self.window_size), min(size[1], self.window_size))
        pixels, boxes = sample_window(pixels, boxes[indices], window, self.zoom, rng)

        clipped = boxes.clip(0, window * 2)
        full_sizes, visible_sizes = (b[:, 2:] - b[:, :2] for b in (boxes, clipped))
        is_ignored = sample.difficult.numpy().copy()
        is_ignored[indices] |= visible_sizes.prod(1) < _MIN_VISIBLE_FRACTION * full_sizes.prod(1)
        is_visible = visible_sizes.min(1) >= 0.5
        boxes, indices = clipped[is_visible], indices[is_visible]
        if self.augmenter:
            pixels, boxes, kept_indices = self.augmenter.transform_with_boxes(pixels, boxes, rng)
            indices = indices[kept_indices]
        image = to_tensor(pixels)
        return image if self.size_divisor else to_float(image), {
            "boxes": torch.from_numpy(boxes).float(),
            "labels": sample.labels[indices],
            "iscrowd": torch.from_numpy(is_ignored[indices]),
            # For a training loop that sees only batches: a window does not show the scale.
            "framing": torch.tensor(self.framing),
            "class_hashes": self.class_hashes,
        }


def collate_lists(items: Sequence[Item]) -> Batch:
    return [image for image, _ in items], [target for _, target in items]


def collate_aligned(items: Sequence[Item]) -> Batch:
    """Transpose the images to the first one's orientation, so that the batch has little padding."""
    images, targets = collate_lists(items)
    is_landscape = images[0].shape[2] >= images[0].shape[1]
    for index, (image, target) in enumerate(items):
        if image.shape[1] != image.shape[2] and (image.shape[2] > image.shape[1]) != is_landscape:
            images[index] = image.transpose(1, 2)
            targets[index] = target | {"boxes": target["boxes"][:, [1, 0, 3, 2]]}
    return images, targets


def collate_packed(
    items: Sequence[Item], collate: Callable[[Sequence[Item]], Batch], size_divisor: int
) -> PackedBatch:
    return PackedBatch.from_lists(*collate(items), size_divisor)


class CollageDataset(ImageDataset[Item]):
    """RGBA `leaves` pasted onto backgrounds: new in each training epoch, fixed in validation.

    The cached images are the backgrounds. Every second one is among `photos`, if there are any.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        info: DatasetInfo,
        cache_bytes: float,
        augmenter: Augmenter | None,
        leaves: Sequence[Pixels],
        photos: Sequence[Photo],
        split: str,
    ) -> None:
        assert info.framing
        self.leaves, self.split, self.image_size = leaves, split, info.framing.image_size
        item_count = _COLLAGE_COUNTS[split] if leaves else 0
        indices = range(min(item_count, _BACKGROUND_COUNT))
        self.photos = {i: photos[i // 2 % len(photos)] for i in indices[1::2] if photos}
        cache = ImageCache(list(map(self._get_background_size, indices)), cache_bytes)
        super().__init__(samples, info, cache, augmenter)
        self.image_indices = [index % _BACKGROUND_COUNT for index in range(item_count)]

    def decode_image(self, image_index: int) -> Pixels:
        if image_index not in self.photos:
            rng = np.random.default_rng([image_index, len(self.leaves)])
            return make_background(self.leaves, self.cache.sizes[image_index][0], rng)
        with open_photo(self.photos[image_index]) as decoder:
            return decoder.decode(self.cache.sizes[image_index])

    def make_item(self, image_index: int, pixels: Pixels) -> Item:
        rng = make_rng() if self.split == "train" else np.random.default_rng(image_index)
        pixels, boxes = make_collage(self.leaves, pixels, self.image_size, rng)
        if self.augmenter:
            pixels, boxes, _ = self.augmenter.transform_with_boxes(pixels, boxes, rng)
        target = {"boxes": torch.tensor(boxes).float(), "labels": torch.zeros(len(boxes)).long()}
        return to_float(to_tensor(pixels)), target

    def _get_background_size(self, index: int) -> Size:
        if index not in self.photos:
            return self.image_size * 5 // 4, self.image_size * 5 // 4
        with open_photo(self.photos[index]) as decoder:
            return fit_size(decoder.size, 2 * self.image_size)
