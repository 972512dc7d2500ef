"""A training batch in a few tensors, for fast transfer between processes and devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from leafspot.images.conversion import to_float
from leafspot.structures.images import ImageBatch
from leafspot.structures.targets import DetectionTarget, TargetBatch


class PackedBatch:
    """Padded uint8 images and padded targets. It still unpacks as `images, targets = batch`.

    Unpacking builds the usual lists, of float images and of dicts. A hook may then modify them,
    so they replace `images` and `targets` from there on.
    """

    def __init__(
        self, images: ImageBatch, targets: TargetBatch, arrays: list[dict[str, np.ndarray]]
    ) -> None:
        self.images, self.targets = images, targets
        self.arrays = arrays  # the unpadded targets; a worker would send each tensor as a file
        self.lists: tuple[list[Tensor], list[dict[str, Tensor]]] | None = None

    @classmethod
    def from_lists(
        cls, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]], size_divisor: int
    ) -> PackedBatch:
        return cls(
            ImageBatch.from_images(images, size_divisor),
            TargetBatch.from_targets(list(map(DetectionTarget.from_dict, targets))),
            [{key: column.numpy() for key, column in target.items()} for target in targets],
        )

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        if self.lists is None:
            pixels, sizes = to_float(self.images.pixels), self.images.sizes.tolist()
            self.lists = (
                [image[:, :h, :w] for image, (w, h) in zip(pixels, sizes, strict=True)],
                [
                    {
                        key: torch.tensor(array, device=pixels.device)
                        for key, array in arrays.items()
                    }
                    for arrays in self.arrays
                ],
            )
        return self.lists[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def pin_memory(self) -> PackedBatch:
        return self if self.lists else self._map_tensors(Tensor.pin_memory)

    def to(self, device: torch.device | str) -> Any:
        device = torch.device(device)
        if self.lists:
            return move_data_to_device(self.lists, device)
        return self._map_tensors(
            lambda tensor: tensor.to(device, non_blocking=device.type == "cuda")
        )

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> PackedBatch:
        images, targets = (map(function, tensors) for tensors in (self.images, self.targets))
        return PackedBatch(ImageBatch(*images), TargetBatch(*targets), self.arrays)
