"""The base of the datasets for boxes, masks, classes and collages, and its cache."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from leafspot._utils.parallel import read_all
from leafspot.data.datasets.augmentation import Augmenter
from leafspot.images.conversion import Pixels, Size
from leafspot.images.decoding import open_photo
from leafspot.structures import DatasetInfo, Sample


class ImageCache:
    """Keeps the first images that fit in `max_bytes`, in one buffer that workers can share.

    The others are decoded on every access: under shuffling no eviction policy does better. Memory
    is committed only as it is filled.
    """

    def __init__(self, sizes: Sequence[Size], max_bytes: float, channel_count: int = 3) -> None:
        self.sizes = sizes
        self.offsets = channel_count * np.cumsum([0, *(width * height for width, height in sizes)])
        self.capacity = int(np.searchsorted(self.offsets, max_bytes, side="right")) - 1
        self.buffer = torch.empty(int(self.offsets[self.capacity]), dtype=torch.uint8)
        self.filled = torch.zeros(self.capacity, dtype=torch.bool)

    def share_memory(self) -> None:
        """Move the cache to shared memory. Raise `RuntimeError` if there is too little."""
        self.buffer.share_memory_()
        self.filled.share_memory_()

    def load(self, index: int, decode: Callable[[int], Pixels]) -> Pixels:
        """Return image `index`, from `decode(index)` unless it is cached."""
        if index >= self.capacity:
            return decode(index)
        values = self.buffer.numpy()[self.offsets[index] : self.offsets[index + 1]]
        pixels, filled = values.reshape(*self.sizes[index][::-1], -1), self.filled.numpy()
        if not filled[index]:
            pixels[...] = decode(index)
            filled[index] = True
        return pixels


class ImageDataset[T](Dataset[T]):
    """Decodes a batch's images in threads, caches them, and makes an item of each.

    A subclass implements `make_item`. It overrides `decode_image` unless the cache's image `i` is
    the photo of `samples[i]`.

    Attributes:
        samples: The labelled photos.
        info: The class names, fingerprints and scale, for the model.
        cache: The decoded images, before augmentation.
        augmenter: The transforms that `make_item` applies, if any.
        image_indices: For each item, the index of its image in `cache`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        info: DatasetInfo,
        cache: ImageCache,
        augmenter: Augmenter | None,
    ) -> None:
        self.samples, self.info, self.cache, self.augmenter = samples, info, cache, augmenter
        self.image_indices: Sequence[int] = range(len(cache.sizes))

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, index: int) -> T:
        return self.make_item(self.image_indices[index], self.load_image(self.image_indices[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[T]:
        image_indices = [self.image_indices[index] for index in indices]
        images = list(read_all(self.load_image, image_indices))
        return list(map(self.make_item, image_indices, images, strict=True))

    def load_image(self, image_index: int) -> Pixels:
        """Return an image from the cache or its file. The caller must not modify it."""
        return self.cache.load(image_index, self.decode_image)

    def decode_image(self, image_index: int) -> Pixels:
        """Return an image at `cache.sizes[image_index]`. It is called in threads."""
        with open_photo(self.samples[image_index].path) as decoder:
            return decoder.decode(self.cache.sizes[image_index])

    def make_item(self, image_index: int, pixels: Pixels) -> T:
        """Return a float (3, H, W) image in [0, 1] and its target, augmented together."""
        raise NotImplementedError
