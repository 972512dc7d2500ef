"""DataModules of photos with boxes: the base class, and a reader for each format."""

import os
from functools import partial
from typing import Any, Literal

from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from leafspot.data.catalog import derived, validation
from leafspot.data.catalog.index import Catalog
from leafspot.data.datasets.augmentation import DefaultBoxAugmenter
from leafspot.data.datasets.detection import (
    DetectionDataset,
    WindowDataset,
    collate_aligned,
    collate_lists,
    collate_packed,
)
from leafspot.data.formats import coco, labelme, voc, yolo
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.formats.split_lists import read_split_lists
from leafspot.data.formats.writing import Format, write_labels
from leafspot.data.modules.base import PhotoDataModule
from leafspot.data.modules.box_statistics import BoxStatistics
from leafspot.data.modules.classification import ClassificationDataModule
from leafspot.errors import DataError
from leafspot.images.drawing import draw_boxes
from leafspot.structures import SPLITS, DataRequest, Framing, LabelRecord

type UnlabelledPolicy = Literal["skip", "healthy"]


class DetectionDataModule(PhotoDataModule):
    """Photos with boxes.

    A batch is a list of (3, H, W) images in [0, 1] and a list of torchvision targets, each with
    (N, 4) `boxes`, (N,) `labels` and (N,) `iscrowd`.

    Args:
        root: The dataset's directory, or a `Catalog`.
        image_size: The longer side that photos are resized to; by default chosen from the boxes.
        window: The largest side of the model's input. Larger images are tiled.
        crop: The side of a training view; by default chosen from the boxes, at most `window`.
        zoom: Training views are up to this many times larger or smaller, if `augment` is on.
        unlabelled: Whether a photo without a label file is excluded (`"skip"`) or is `"healthy"`.
        label_frame: Whether boxes were drawn on the `"upright"` photo or on its `"raw"` pixels,
            before EXIF orientation. `"auto"` means upright unless the label file shows otherwise.
        batch_size: The number of photos in a batch.
        **options: Those of `PhotoDataModule`.

    Raises:
        ValueError: If a size is below 32, `zoom` is below 1, or a string option is unknown.

    Examples:
        >>> data = leafspot.VOCDataModule(root, image_size=64, batch_size=2)
        >>> images, targets = next(iter(data.train_dataloader()))
        >>> len(images), images[0].shape
        (2, torch.Size([3, 64, 64]))
    """

    default_unlabelled: UnlabelledPolicy = "skip"

    def __init__(
        self,
        root: str | os.PathLike[str] | Catalog,
        *,
        image_size: int | None = None,
        window: int | None = None,
        crop: int | None = None,
        zoom: float = 1.3,
        unlabelled: UnlabelledPolicy | None = None,
        label_frame: validation.LabelFrame = "auto",
        batch_size: int = 4,
        **options: Any,
    ) -> None:
        if unlabelled not in (None, "skip", "healthy"):
            raise ValueError(f'unlabelled must be "skip" or "healthy", not {unlabelled!r}.')
        if label_frame not in ("auto", "upright", "raw"):
            raise ValueError(
                f'label_frame must be "auto", "upright" or "raw", not {label_frame!r}.'
            )
        if any(size is not None and size < 32 for size in (image_size, window, crop)) or zoom < 1:
            raise ValueError(
                "image_size, window and crop must be at least 32, and zoom at least 1, not "
                f"{image_size=}, {window=}, {crop=}, {zoom=}."
            )
        self._requested_framing, self._requested_crop = (image_size, window), crop
        self.zoom, self.unlabelled, self.label_frame = zoom, unlabelled, label_frame
        super().__init__(root, batch_size=batch_size, **options)

    def read_labels(self, folder: FileIndex) -> list[LabelRecord]:
        """Return a record for each labelled photo. A new format overrides only this.

        Args:
            folder: The index of the files under `root`.
        """
        raise NotImplementedError

    def read(self, folder: FileIndex) -> list[LabelRecord]:
        if not (records := self.read_labels(folder)):
            return []
        validation.resolve_reserved_labels(records)
        read_split_lists(folder)
        if self.unlabelled != "healthy" and not any(record.annotations for record in records):
            error = (
                f"{records[0].label_path}: annotates no lesion in {records[0].photo_path.name}, "
                "nor does any other label file. Export them again or, if intended, pass "
                'unlabelled="healthy".'
            )
            raise DataError([*folder.log.errors, error])
        paths = folder.list_unlabelled_photos(records, self.unlabelled == "healthy")
        if (self.unlabelled or self.default_unlabelled) == "skip":
            reason = 'photos without labels, which unlabelled="healthy" would keep'
            for path in paths:
                folder.log.record_exclusion(reason, path)
            return records
        if self.unlabelled is None:
            paths = yolo.exclude_unfinished_photos(folder, [r.photo_path for r in records], paths)
        return records + [LabelRecord(path, path, [], folder.get_split(path)) for path in paths]

    def suggest_anchors(self, count: int = 5) -> dict[str, list[float]]:
        """Fit anchors to the training boxes.

        Args:
            count: The maximum number of anchor sizes.

        Returns:
            `anchor_sizes` and `anchor_ratios`, as keyword arguments for a detector.

        Raises:
            DataError: If the train split has no boxes.

        Examples:
            >>> list(data.suggest_anchors())
            ['anchor_sizes', 'anchor_ratios']
        """
        if len(self._box_statistics.sizes) == 0:
            raise DataError(f"{self.root}: the train split has no boxes to fit anchors to.")
        return self._box_statistics.choose_anchors(self.framing, count)

    def crops(self, margin: float = 0.15, **settings: Any) -> ClassificationDataModule:
        """Return a classification DataModule with a sample for each box, in its photo's split.

        Args:
            margin: The context on each side, as a fraction of the box's size.
            **settings: Those of `ClassificationDataModule.over`.

        Examples:
            >>> data.crops().samples()[0].boxes.shape
            torch.Size([1, 4])
        """
        catalog = derived.make_crop_catalog(self.catalog, margin)
        return ClassificationDataModule.over(self, catalog, **settings)

    def photo_labels(self, healthy: str = "healthy", **settings: Any) -> ClassificationDataModule:
        """Return a classification DataModule that gives each photo the class of largest box area.

        Args:
            healthy: The class name of photos without lesions.
            **settings: Those of `ClassificationDataModule.over`.

        Examples:
            >>> len(data.photo_labels().samples()) == len(data.samples())
            True
        """
        catalog = derived.make_photo_catalog(self.catalog, healthy)
        return ClassificationDataModule.over(self, catalog, **settings)

    def write(
        self, folder: str | os.PathLike[str], format: Format, overwrite: bool = False
    ) -> None:
        """Copy the labelled photos, with repaired labels and their splits, in any format.

        Args:
            folder: The output directory.
            format: `"voc"`, `"coco"`, `"yolo"` or `"labelme"`.
            overwrite: Whether existing label files may be replaced.

        Raises:
            DataError: If a label file exists and `overwrite` is false.

        Examples:
            >>> data.write("copy", "yolo")
            >>> leafspot.YOLODataModule("copy").class_names == data.class_names
            True
        """
        write_labels({s: self.samples(s) for s in SPLITS}, folder, format, overwrite=overwrite)

    def _set_catalog(self, catalog: Catalog) -> None:
        super()._set_catalog(catalog)
        self._box_statistics = statistics = BoxStatistics(self.samples("train") or self.samples())
        self.framing: Framing = statistics.choose_framing(*self._requested_framing)
        crop = statistics.choose_crop_size(self.framing) if self.augment else self.framing.window
        self.crop: int = self._requested_crop or crop

    def _make_dataset(self, split: str, request: DataRequest) -> Any:
        framing = self.framing if self._is_fitting else request.framing or self.framing
        entries = self._select_entries(split, request)
        arguments = self._get_dataset_arguments(split, entries, framing=framing)
        if split != "train":
            return DetectionDataset(*arguments)
        augmenter = (
            DefaultBoxAugmenter()
            if self.augment is True
            else self._make_augmenter(split, with_boxes=True)
        )
        zoom = self.zoom if self.augment else 1
        return WindowDataset(*arguments, augmenter, self.crop, zoom, request.size_divisor)

    def _batch_dataset(self, dataset: Any, split: str, **options: Any) -> DataLoader[Any]:
        may_transpose = split == "train" and self.augment is True
        options["collate_fn"] = collate = collate_aligned if may_transpose else collate_lists
        if size_divisor := getattr(dataset, "size_divisor", None):
            options["collate_fn"] = partial(
                collate_packed, collate=collate, size_divisor=size_divisor
            )
        if split != "train" and self.framing.image_size > self.framing.window:
            options["batch_size"] = 1  # the tiles of one image are a batch already
        return super()._batch_dataset(dataset, split, **options)

    def _draw_target(self, image: Image.Image, target: dict[str, Tensor]) -> Image.Image:
        size = image.size
        image.thumbnail((640, 640))
        draw_boxes(image, size, target["boxes"], target["labels"], self.class_names)
        return image


class VOCDataModule(DetectionDataModule):
    """PASCAL VOC XML files, as LabelImg writes them.

    Args:
        root: The dataset's directory.
        one_based: Whether the first pixel is 1, as in the original VOC challenge, instead of 0.
        **options: Those of `DetectionDataModule`.

    Examples:
        >>> leafspot.VOCDataModule(root).class_names
        ['blight', 'rust']
    """

    def __init__(
        self, root: str | os.PathLike[str], *, one_based: bool = False, **options: Any
    ) -> None:
        self.one_based = one_based
        super().__init__(root, **options)

    def read_labels(self, folder: FileIndex) -> list[LabelRecord]:
        return voc.read_voc(folder, self.one_based)


class COCODataModule(DetectionDataModule):
    """COCO JSON files: one for the dataset, or one for each split.

    It takes the arguments of `DetectionDataModule`.

    Examples:
        >>> data.write("coco", "coco")
        >>> leafspot.COCODataModule("coco").class_names
        ['blight', 'rust']
    """

    def read_labels(self, folder: FileIndex) -> list[LabelRecord]:
        return coco.read_coco(folder)


class YOLODataModule(DetectionDataModule):
    """YOLO boxes or polygons. A photo without a label file is healthy, unless many lack one.

    It takes the arguments of `DetectionDataModule`.

    Examples:
        >>> data.write("yolo", "yolo")
        >>> leafspot.YOLODataModule("yolo").class_names
        ['blight', 'rust']
    """

    default_unlabelled = "healthy"

    def read_labels(self, folder: FileIndex) -> list[LabelRecord]:
        return yolo.read_yolo(folder, self._class_order)


class LabelMeDataModule(DetectionDataModule):
    """LabelMe JSON files with rectangles, polygons or circles, each of which gives a box.

    It takes the arguments of `DetectionDataModule`.

    Examples:
        >>> data.write("labelme", "labelme")
        >>> leafspot.LabelMeDataModule("labelme").class_names
        ['blight', 'rust']
    """

    def read_labels(self, folder: FileIndex) -> list[LabelRecord]:
        return labelme.read_labelme(folder)
