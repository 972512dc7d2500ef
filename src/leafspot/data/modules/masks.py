"""The DataModule of photos with mask files."""

import os
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from leafspot.data.datasets.detection import collate_lists
from leafspot.data.datasets.masks import MaskDataset
from leafspot.data.formats import label_maps, mask_files
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.modules.base import PhotoDataModule
from leafspot.errors import DataError
from leafspot.images.conversion import Size
from leafspot.images.drawing import dim_background, draw_contours
from leafspot.structures import DataRequest, LabelRecord, Sample

_CHECKED_MASK_COUNT = 12


class MaskDataModule(PhotoDataModule):
    """Photos with masks: the ground truth for a segmenter, a locator or severity.

    A mask has its photo's name, and is in a directory such as `Masks` or ends in `_mask`. If `root`
    defines no splits, all photos are in the test split by default.

    A batch is a list of (3, H, W) images in [0, 1] and a list of dicts with the bool (H, W) masks
    `mask`, of the leaf, and `lesions`. In training, `augment` transforms the masks with the image.

    Args:
        root: The dataset's directory.
        masks: The name of the masks' directory, if it is unusual or there are several.
        background: The background's grey value, palette index or RGB colour, or None if leaves
            fill the photos. Every other value is leaf.
        lesion: The same for lesions, which are leaf too, or a list of several. By default the
            values 2 to 15; `[]` declares that the masks mark whole leaves only.
        with_boxes: Whether each target has a (4,) `box` around its mask, to initialise a segmenter.
        image_size: Larger photos are reduced to this longer side in batches.
        batch_size: The number of photos in a batch.
        **options: Those of `PhotoDataModule`.

    Raises:
        DataError: If the masks contradict `background` or `lesion`.

    Examples:
        >>> from PIL import Image
        >>> image, mask = Image.new("RGB", (40, 30), "white"), Image.new("L", (40, 30))
        >>> image.paste("green", (10, 10, 30, 20))
        >>> mask.paste(255, (10, 10, 30, 20))
        >>> _ = image.save("leaf.png"), mask.save("leaf_mask.png")
        >>> data = leafspot.MaskDataModule(".")
        >>> leaf, lesions = data.masks_of(data.samples()[0])
        >>> int(leaf.sum()), int(lesions.sum())
        (200, 0)
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        masks: str | None = None,
        background: label_maps.MaskValue | None = 0,
        lesion: label_maps.MaskValue | list[label_maps.MaskValue] | None = None,
        with_boxes: bool = False,
        image_size: int = 2048,
        batch_size: int = 4,
        **options: Any,
    ) -> None:
        self.masks, self.background, self.with_boxes = masks, background, with_boxes
        self.lesion, self.image_size = label_maps.parse_lesion_values(lesion), image_size
        self._is_lesion_declared = lesion is not None
        options.setdefault("split", (0, 0, 1))
        super().__init__(root, batch_size=batch_size, **options)

    def read(self, folder: FileIndex) -> list[LabelRecord]:
        if not (records := mask_files.read_mask_files(folder, self.masks)):
            return []
        subset = records[:: len(records) // _CHECKED_MASK_COUNT + 1]
        maps = [
            label_maps.read_label_map(r.label_path, self.background, self.lesion) for r in subset
        ]
        error = label_maps.find_label_map_error(maps, self.background is not None)
        paths = [record.photo_path for record in subset]
        if not (error or self._is_lesion_declared) and label_maps.are_lesions_only(maps, paths):
            error = (
                "seems to mark lesions, not the leaf: the photo is greener around the mask. If "
                "leaves fill the photos, pass background=None and the lesions' value, as in "
                "lesion=255. If the masks do mark leaves, pass lesion=[]."
            )
        if error:
            raise DataError(f"{subset[0].label_path}: like the other masks, {error}")
        return records

    def masks_of(self, sample: Sample, size: Size | None = None) -> tuple[Tensor, Tensor]:
        """Read the masks of a sample. The class's docstring has an example.

        Args:
            sample: One of `samples()`.
            size: The masks' width and height; by default the photo's.

        Returns:
            The bool (H, W) masks of the leaf, including its lesions, and of the lesions.
        """
        label_map = _load_label_map(self.background, self.lesion, sample, size or sample.size)
        return torch.from_numpy(label_map > 0), torch.from_numpy(label_map > 1)

    def plot(self, split: str = "test", count: int = 8) -> Image.Image:
        """Draw photos dimmed outside their leaves, with the lesions outlined.

        It takes the arguments of `PhotoDataModule.plot`, but `split` is `"test"` by default.
        """
        return super().plot(split, count)

    def _make_dataset(self, split: str, request: DataRequest) -> MaskDataset:
        return MaskDataset(
            *self._get_dataset_arguments(split, self._select_entries(split, request)),
            self._make_augmenter(split),
            self.image_size,
            partial(_load_label_map, self.background, self.lesion),
            self.with_boxes,
        )

    def _batch_dataset(self, dataset: Any, split: str, **options: Any) -> DataLoader[Any]:
        return super()._batch_dataset(dataset, split, collate_fn=collate_lists, **options)

    def _draw_target(self, image: Image.Image, target: dict[str, Tensor]) -> Image.Image:
        image = draw_contours(dim_background(image, target["mask"]), target["lesions"])
        image.thumbnail((480, 480))
        return image

    def _describe_missing_labels(self, files: FileIndex) -> str:
        return (
            f"{self.root}: no photo has a mask of the same name. Put the masks in a "
            'directory called Masks, or name theirs with masks="...".'
        )


def _load_label_map(
    background: label_maps.MaskValue | None,
    lesions: list[label_maps.MaskValue],
    sample: Sample,
    size: Size,
) -> np.ndarray:
    assert sample.mask
    label_map = label_maps.read_label_map(sample.mask, background, lesions)
    return cv2.resize(label_map, size, interpolation=cv2.INTER_NEAREST_EXACT)
