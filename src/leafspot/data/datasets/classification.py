"""Datasets of classes. An item is a float (3, S, S) image, or its features, and a label."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from leafspot._utils.files import get_file_stamp
from leafspot._utils.parallel import read_all
from leafspot.data.catalog.index import Entry
from leafspot.data.datasets.augmentation import Augmenter, make_rng, sample_crop
from leafspot.data.datasets.base import ImageCache, ImageDataset
from leafspot.images.conversion import Pixels, Size, to_float, to_tensor
from leafspot.images.decoding import load_pixels, resize_pixels
from leafspot.ops.crops import Crop
from leafspot.structures import DatasetInfo, FeatureEncoder, LeafExtractor, Sample

_ENCODER_BATCH_SIZE = 8


class ExtractedLeaves:
    """The main leaf of each photo. `store` keeps the leaves for later datasets."""

    def __init__(
        self,
        paths: Sequence[Path],
        extractor: LeafExtractor,
        store: dict[Hashable, Any],
        is_fitting: bool,
    ) -> None:
        keys = {path: (path, get_file_stamp(path), extractor.key) for path in paths}
        new_paths = [path for path, key in keys.items() if key not in store]
        store.update(zip(map(keys.get, new_paths), extractor.find(new_paths), strict=True))
        self.leaves = {path: store[key] for path, key in keys.items()}
        self.key, self.long_side, self.is_fitting = extractor.key, extractor.long_side, is_fitting

    def load_masked_crop(self, path: Path) -> Pixels:
        """Return the leaf on black. A photo without a leaf is whole in `fit`, and black after."""
        (pixels, size), leaf = load_pixels(path, self.long_side, enlarge=False), self.leaves[path]
        return leaf.get_masked_crop(pixels, size) if leaf else pixels * self.is_fitting


class ClassificationDataset(ImageDataset[tuple[Tensor, int]]):
    """Whole photos, crops or extracted leaves, resized to a square of `image_size`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        info: DatasetInfo,
        cache_bytes: float,
        augmenter: Augmenter | None,
        image_size: int,
        leaves: ExtractedLeaves | None = None,
    ) -> None:
        # Oversample, so that a random crop still has the model's resolution.
        max_size = round(image_size * 1.2) if augmenter else image_size
        sizes = [_get_cached_size(sample, max_size) for sample in samples]
        super().__init__(samples, info, ImageCache(sizes, cache_bytes), augmenter)
        self.image_size, self.leaves = image_size, leaves

    def decode_image(self, image_index: int) -> Pixels:
        sample, size = self.samples[image_index], self.cache.sizes[image_index]
        if self.leaves:
            return resize_pixels(self.leaves.load_masked_crop(sample.path), size)
        if len(sample.boxes):
            return resize_pixels(load_crop(sample), size)
        return super().decode_image(image_index)

    def make_item(self, image_index: int, pixels: Pixels) -> tuple[Tensor, int]:
        return to_float(self.make_view(pixels)), int(self.samples[image_index].labels)

    def make_view(self, pixels: Pixels, rng: np.random.Generator | None = None) -> Tensor:
        """Return the augmented and resized image, as uint8 (3, S, S)."""
        if self.augmenter:
            rng = rng or make_rng()
            pixels = self.augmenter.transform_image(sample_crop(pixels, rng), rng)
        return to_tensor(resize_pixels(pixels, (self.image_size, self.image_size)))


def load_crop(sample: Sample) -> Pixels:
    """Return the pixels in the sample's one box."""
    x1, y1, x2, y2 = _get_crop(sample)
    return _load_full_image(sample.path, get_file_stamp(sample.path))[y1:y2, x1:x2].copy()


def _get_crop(sample: Sample) -> Crop:
    return Crop.from_box(sample.boxes[0].tolist(), sample.size[::-1])


def _get_cached_size(sample: Sample, max_size: int) -> Size:
    """Cache small images at their original size: they are enlarged when an item is made."""
    size = _get_crop(sample).shape[::-1] if len(sample.boxes) else sample.size
    return size if max(size) <= max_size else (max_size, max_size)


@lru_cache(maxsize=2)
def _load_full_image(path: Path, stamp: str | None) -> Pixels:
    return load_pixels(path)[0]


class FeatureDataset(Dataset[tuple[Tensor, int]]):
    """The features of a few views of each sample. `views[v]` is the dataset that makes view `v`.

    A vector is computed when it is first drawn, so that the work counts against `max_time`.
    `store` keeps it for folds and later fits, under a key with everything that it depends on: the
    file, the crop, the size, the weights and the augmentation.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        views: Sequence[ClassificationDataset],
        encoder: FeatureEncoder,
        store: dict[Hashable, Tensor],
    ) -> None:
        self.info, self.views, self.encoder, self.store = views[0].info, views, encoder, store
        self.labels = [int(entry.sample.labels) for entry in entries]
        self.sources = [(*e.digest, *e.sample.boxes.flatten().tolist()) for e in entries]
        self.stamps = [get_file_stamp(entry.path) for entry in entries]
        self.view_keys = [
            (index, repr(v.augmenter), v.image_size, v.leaves and v.leaves.key, encoder.key)
            for index, v in enumerate(views)
        ]
        # Each sample cycles through its views, from a random one.
        self.draw_counts = torch.randint(len(views), (len(entries),)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, int]]:
        jobs = [(index, self._draw_view(index)) for index in indices]
        new_jobs = [job for job in dict.fromkeys(jobs) if self._get_key(*job) not in self.store]
        decoded = read_all(lambda job: self.views[job[1]].load_image(job[0]), new_jobs)
        for batch in batched(new_jobs, _ENCODER_BATCH_SIZE, strict=False):
            # Seeded by the content, so results do not depend on which views were already stored.
            rngs = (np.random.default_rng([v, *map(int, self.sources[i])]) for i, v in batch)
            images = [self.views[view].make_view(next(decoded), next(rngs)) for _, view in batch]
            for job, vector in zip(batch, self.encoder.encode(images), strict=True):
                self.store[self._get_key(*job)] = vector
        return [(self.store[self._get_key(*job)], self.labels[job[0]]) for job in jobs]

    def _get_key(self, index: int, view: int) -> Hashable:
        return self.sources[index], self.stamps[index], self.view_keys[view]

    def _draw_view(self, index: int) -> int:
        views: Sequence[int] = range(len(self.views))
        if not self.encoder.has_time():
            views = [view for view in views if self._get_key(index, view) in self.store] or [0]
        self.draw_counts[index] += 1
        return views[self.draw_counts[index] % len(views)]
