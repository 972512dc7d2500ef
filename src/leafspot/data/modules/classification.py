"""DataModules of photos with one label each."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

from PIL import Image
from torch.utils.data import DataLoader, Subset

from leafspot._utils.parallel import read_all, track_progress
from leafspot.data.catalog.index import Catalog
from leafspot.data.datasets.augmentation import make_default_transforms, make_field_transforms
from leafspot.data.datasets.classification import (
    ClassificationDataset,
    ExtractedLeaves,
    FeatureDataset,
)
from leafspot.data.formats import layout, recognise
from leafspot.data.formats.class_directories import read_class_directories
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.modules.base import PhotoDataModule
from leafspot.images.drawing import draw_caption
from leafspot.structures import DataRequest, Framing, LabelRecord

_DEFAULT_IMAGE_SIZE = 320  # if neither the DataModule nor the model has one


class ClassificationDataModule(PhotoDataModule):
    """Photos with one label each. A batch is (B, 3, S, S) images in [0, 1] and (B,) labels.

    While it fits a frozen `TransferClassifier`, its DataLoaders yield cached features instead.

    Args:
        root: The dataset's directory, or a `Catalog`.
        image_size: The side S of the square that photos are resized to; by default the model's.
        repeats: The number of views of each training photo in an epoch.
        **options: Those of `PhotoDataModule`.

    Examples:
        >>> images, labels = next(iter(data.crops(image_size=32, batch_size=2).train_dataloader()))
        >>> images.shape, labels.shape
        (torch.Size([2, 3, 32, 32]), torch.Size([2]))
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | Catalog,
        *,
        image_size: int | None = None,
        repeats: int = 1,
        **options: Any,
    ) -> None:
        self.image_size, self.repeats = image_size, repeats
        self._store: dict[Hashable, Any] = {}  # of features and leaves, shared with the folds
        super().__init__(root, **options)

    @classmethod
    def over(
        cls,
        parent: PhotoDataModule,
        catalog: Catalog,
        *,
        image_size: int | None = None,
        batch_size: int = 16,
        augment: bool | Sequence[Any] = True,
    ) -> Self:
        """Construct a DataModule of samples that are already read.

        Args:
            parent: The source of `split`, `seed`, `num_workers` and `cache_gb`.
            catalog: The samples, with their splits.
            image_size: As in the constructor.
            batch_size: As in the constructor.
            augment: As in the constructor.

        Examples:
            >>> crops = data.crops()
            >>> leafspot.ClassificationDataModule.over(data, crops.catalog, batch_size=2).batch_size
            2
        """
        return cls(
            catalog,
            image_size=image_size,
            batch_size=batch_size,
            augment=augment,
            split=parent.split_fractions,
            seed=parent.seed,
            num_workers=parent.num_workers,
            cache_gb=parent.cache_gb,
        )

    def predict_dataloader(self) -> Any:
        are_crops = any(len(sample.boxes) for sample in self.samples("test"))
        return self._make_loader("test") if are_crops else super().predict_dataloader()

    def _make_dataset(self, split: str, request: DataRequest) -> Any:
        sizes = [self.image_size, request.framing and request.framing.image_size]
        size = next(filter(None, sizes if self._is_fitting else sizes[::-1]), _DEFAULT_IMAGE_SIZE)
        entries, leaves = self._select_entries(split, request), None
        if request.leaf_extractor and not any(len(entry.sample.boxes) for entry in entries):
            paths = [entry.path for entry in entries]
            leaves = ExtractedLeaves(paths, request.leaf_extractor, self._store, self._is_fitting)
        samples, info, cache_bytes = self._get_dataset_arguments(
            split,
            entries,
            framing=Framing(size, size) if self.image_size else None,
            is_leaf_extracted=leaves is not None,
        )
        make_defaults = make_field_transforms if leaves else make_default_transforms
        augmenter = self._make_augmenter(split, make_defaults)
        # A pipeline extracts the leaves of crops from each batch, so it needs their pixels.
        if not request.encoder or (request.leaf_extractor and not leaves):
            return ClassificationDataset(samples, info, cache_bytes, augmenter, size, leaves)
        plain, augmented = (
            ClassificationDataset(samples, info, 0, a, size, leaves) for a in (None, augmenter)
        )
        views = [plain] + [augmented] * (request.encoder.views - 1 if augmenter else 0)
        return FeatureDataset(entries, views, request.encoder, self._store)

    def _batch_dataset(self, dataset: Any, split: str, **options: Any) -> DataLoader[Any]:
        if self._is_fitting and isinstance(dataset, ClassificationDataset):
            # Filling the cache in order decodes a photo once for all its crops.
            images = read_all(dataset.load_image, range(dataset.cache.capacity))
            list(track_progress(images, dataset.cache.capacity, "Reading"))
        if split == "train" and self.repeats > 1:
            dataset = Subset(dataset, list(range(len(dataset))) * self.repeats)
        return super()._batch_dataset(dataset, split, **options)

    def _draw_target(self, image: Image.Image, target: int) -> Image.Image:
        draw_caption(image, self.class_names[target])
        return image

    def _filter_renamed(self, records: list[LabelRecord]) -> list[LabelRecord]:
        return [record for record in records if record.annotations]


class ImageFolderDataModule(ClassificationDataModule):
    """A directory for each class, with or without `train`, `val` and `test` directories.

    It takes the arguments of `ClassificationDataModule`.

    Examples:
        >>> import pathlib, shutil
        >>> for name, photo in zip(["rust", "blight"], photos):
        ...     pathlib.Path("classes", name).mkdir(parents=True)
        ...     _ = shutil.copy(photo, f"classes/{name}")
        >>> leafspot.ImageFolderDataModule("classes").class_names
        ['blight', 'rust']
    """

    def read(self, folder: FileIndex) -> list[LabelRecord]:
        # So far, `labelled_photos` holds those of `unlabelled_photos`, which must not add a class.
        excluded = folder.labelled_photos
        if excluded and (names := {p.parent.name for p in folder.photos if p not in excluded}):
            excluded = {p for p in excluded if not (folder.get_split(p) and p.parent.name in names)}
            folder.set_photos([photo for photo in folder.photos if photo not in excluded])
        records = read_class_directories(folder)
        names = {record.annotations[0].name.lower() for record in records}
        may_have_boxes = len(names) < 2 or names & layout.PHOTO_DIRECTORY_NAMES
        return [] if may_have_boxes and recognise.suggest_data_module(folder) else records
