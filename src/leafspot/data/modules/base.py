"""The base of all DataModules: reading a directory, splits, folds and DataLoaders."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

from lightning import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_pil_image

from leafspot._utils.text import validate_class_names
from leafspot.data.catalog import building, leakage, splits, validation
from leafspot.data.catalog.audit import Audit, audit_catalog
from leafspot.data.catalog.index import Catalog, Entry
from leafspot.data.catalog.metadata import has_changed, stack_features
from leafspot.data.datasets.augmentation import Augmenter, make_default_transforms
from leafspot.data.formats import layout, recognise
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.data.modules.loaders import get_worker_options
from leafspot.errors import DataError, DataWarning
from leafspot.images.drawing import make_image_grid
from leafspot.images.fingerprints import make_fingerprints, merge_fingerprints
from leafspot.structures import SPLITS, DataRequest, DatasetInfo, LabelRecord, Sample

_CACHE_FRACTIONS = {"train": 0.8, "val": 0.2, "test": 0}
_ROOT_HINT = "Pass the directory above the photos and labels as root."


class PhotoDataModule(LightningDataModule):
    """A directory of labelled photos, which the constructor reads and validates.

    This is the base class of all DataModules, and takes the options that they share.

    Args:
        root: The dataset's directory, which is never modified, or a `Catalog` that is already read
            and split.
        class_names: The order of the classes; sorted by default.
        rename: New names for classes, to merge them, or None to drop one.
        groups: Labelled photos that must share a split, such as those of a plant, plot or day: a
            function of the photo's path, or a mapping from its name. Duplicates always share one.
        split: The fractions of train, val and test, for the splits that `root` does not define.
        seed: The seed of the split.
        skip_bad: Exclude unusable files, and list them in `audit()`, instead of raising.
        encoding: The encoding of all label files, if it is not UTF-8 and they do not declare it.
        unlabelled_photos: A directory of further photos, inside or outside `root`. They are in no
            split, and never count as healthy. See `list_unlabelled_photos`.
        augment: False for no augmentation, or albumentations transforms to replace the default.
        batch_size: The number of photos in a batch.
        num_workers: The number of loading processes. By default 0, unless the model would wait.
        cache_gb: The maximum memory for decoded photos, in gigabytes.

    Raises:
        DataError: If there is no labelled photo or, without `skip_bad`, a file is unusable.
        ValueError: If `split` is not three non-negative fractions.

    Examples:
        >>> data = leafspot.VOCDataModule(root, split=(1, 0, 0), rename={"blight": None})
        >>> data.class_names, data.samples("test")
        (['rust'], [])
    """

    label_frame: validation.LabelFrame = "auto"
    _request = DataRequest()  # the running model's, but only while `_make_loader` calls `dataset`

    def __init__(
        self,
        root: str | os.PathLike[str] | Catalog,
        *,
        class_names: Sequence[str] | None = None,
        rename: Mapping[str, str | None] | None = None,
        groups: building.Groups | None = None,
        split: Sequence[float] = (0.8, 0.1, 0.1),
        seed: int = 0,
        skip_bad: bool = False,
        encoding: str | None = None,
        unlabelled_photos: str | os.PathLike[str] | None = None,
        augment: bool | Sequence[Any] = True,
        batch_size: int = 16,
        num_workers: int | None = None,
        cache_gb: float = 1.5,
    ) -> None:
        super().__init__()
        if len(split) != 3 or min(split) < 0 or not sum(split) > 0:
            raise ValueError(f"split must be three fractions, like (0.8, 0.1, 0.1), not {split}.")
        self.augment, self.batch_size, self.num_workers = augment, batch_size, num_workers
        self.cache_gb, self.seed, self.split_fractions = max(cache_gb, 0), seed, split
        if isinstance(root, Catalog):
            if class_names or rename or groups or unlabelled_photos:
                raise ValueError(
                    "root is a Catalog, which is already read. Pass class_names, rename, groups "
                    "and unlabelled_photos to the DataModule that read it."
                )
            self._set_catalog(root)
            return
        self.root = Path(root).expanduser().absolute()
        self._class_order = None if class_names is None else validate_class_names(class_names)
        catalog = self._read_catalog(encoding, rename, groups, skip_bad, unlabelled_photos)
        self._set_catalog(splits.fill_splits(catalog, split, seed))
        if message := leakage.describe_leaks(self.catalog):
            rank_zero_info(message)
        for message in leakage.describe_label_problems(self.catalog):
            warnings.warn(message, DataWarning, stacklevel=3)

    def __str__(self) -> str:
        """Summarise the splits. Lightning's version would build every DataLoader."""
        counts = ", ".join(f"{len(self.samples(split))} {split}" for split in SPLITS)
        return f"{type(self).__name__}({self.root}: {counts}; classes {self.class_names})"

    @property
    def class_names(self) -> list[str]:
        """The names that labels index."""
        return list(self.catalog.class_names)

    def read(self, folder: FileIndex) -> list[LabelRecord]:
        """Return the labels as their files state them. A new format overrides only this.

        Args:
            folder: The index of the files under `root`.
        """
        raise NotImplementedError

    def samples(self, split: str | None = None) -> list[Sample]:
        """Return the labelled samples.

        Args:
            split: `"train"`, `"val"`, `"test"`, or None for all.

        Raises:
            ValueError: If `split` is anything else.

        Examples:
            >>> data.samples("train")[0].path.suffix
            '.jpg'
        """
        return [entry.sample for entry in self.catalog.get_entries(split)]

    def list_unlabelled_photos(self) -> list[Path]:
        """Return the photos of `unlabelled_photos` that training may use.

        None has labels, and none is a duplicate of a validation or test photo. Each fold has its
        own list.

        Examples:
            >>> _ = leafspot.make_synthetic_leaves("unlabelled", 2, size=64, seed=99)
            >>> data = leafspot.VOCDataModule(root, unlabelled_photos="unlabelled")
            >>> [path.name for path in data.list_unlabelled_photos()]
            ['leaf_0000.jpg', 'leaf_0001.jpg']
        """
        return [entry.path for entry in self.catalog.get_trainable_unlabelled_entries()]

    def dataset(self, split: str) -> Any:
        """Return the torch dataset of a split, for a custom DataLoader.

        Args:
            split: `"train"`, which is augmented, `"val"` or `"test"`.

        Returns:
            Pairs of a float (3, H, W) image in [0, 1] and its target, whichever model is running.

        Raises:
            DataError: If the train or test split is empty, or a photo has changed on disk.

        Examples:
            >>> image, target = data.dataset("val")[0]
            >>> len(image), target["boxes"].shape[1]
            (3, 4)
        """
        return self._make_dataset(split, self._request)

    def audit(self) -> Audit:
        """Return the counts, repairs, leaks and conflicts, to print or to show in a notebook.

        Examples:
            >>> sum(data.audit().photos.values()) == len(data.samples())
            True
        """
        return audit_catalog(self.catalog)

    def plot(self, split: str = "train", count: int = 8) -> Image.Image:
        """Draw samples as a model receives them: resized and, in training, augmented.

        Args:
            split: `"train"`, `"val"` or `"test"`.
            count: The maximum number of samples, evenly spaced.

        Returns:
            A grid of the images with their labels.

        Raises:
            DataError: If the split is empty.

        Examples:
            >>> data.plot(count=2).save("samples.jpg")
        """
        if not len(dataset := self.dataset(split)):
            raise self.make_empty_split_error(split)
        indices = range(0, len(dataset), max(len(dataset) // count, 1))[:count]
        items = (dataset[index] for index in indices)
        return make_image_grid([self._draw_target(to_pil_image(x), target) for x, target in items])

    def folds(self, count: int = 5, seed: int | None = None) -> list[Self]:
        """Split all samples for grouped, stratified k-fold cross-validation.

        Args:
            count: The number of folds.
            seed: The seed of the folds; by default the DataModule's.

        Returns:
            DataModules of this class and with these settings. Each sample is tested in one.

        Raises:
            DataError: If `count` is below 2 or above the number of groups.

        Examples:
            >>> sum(len(fold.samples("test")) for fold in data.folds(3)) == len(data.samples())
            True
        """
        val_fraction = self.split_fractions[1] / sum(self.split_fractions)
        seed = self.seed if seed is None else seed
        catalogs = splits.make_folds(self.catalog, count, val_fraction, seed)
        return list(map(self._copy_with_catalog, catalogs))

    def split_like(self, other: PhotoDataModule) -> Self:
        """Return a copy with only the photos of `other`, each in the split that it has there.

        Args:
            other: A DataModule of the same files.

        Examples:
            >>> fold = data.folds(2)[0]
            >>> data.split_like(fold).samples("test") == fold.samples("test")
            True
        """
        split_by_path = {entry.path: entry.split for entry in other.catalog.entries}
        entries = [
            replace(entry, split=split_by_path[entry.path])
            for entry in self.catalog.entries
            if entry.path in split_by_path
        ]
        return self._copy_with_catalog(replace(self.catalog, entries=entries))

    def held_out(self, split: str, model: Any = None) -> list[Entry]:
        """Return the entries of `split` that may be scored.

        An entry is excluded if its group is in an earlier split, or if `model` was fitted on a
        photo of its group or a duplicate. The latter raises a `DataWarning`.

        Args:
            split: `"val"` or `"test"`. `"train"` is returned whole.
            model: A model, an exported model or a request: anything with `fit_fingerprints`.

        Raises:
            DataError: If a photo has changed on disk.

        Examples:
            >>> [entry.sample for entry in data.held_out("test")] == data.samples("test")
            True
        """
        entries = self.catalog.get_entries(split)
        photos = {entry.path: entry.metadata for entry in entries}
        if changed_paths := [path for path in photos if has_changed(path, photos[path])]:
            cause = "was changed or removed after the DataModule was built. Build it again."
            raise DataError([f"{path}: {cause}" for path in changed_paths])
        entries = list(compress(entries, [not leak for leak in self.catalog.find_leaks(split)]))
        earlier_splits = SPLITS[: SPLITS.index(split)]
        by_split = getattr(model, "fit_fingerprints", {})
        fingerprints = merge_fingerprints(by_split[s] for s in earlier_splits if s in by_split)
        is_fitted = leakage.find_fitted_entries(entries, self.catalog, fingerprints)
        if is_fitted.any():
            warnings.warn(
                f"{is_fitted.sum()} of {len(entries)} {split} samples are left out of the metrics: "
                f"they, their duplicates or their groups were in {' or '.join(earlier_splits)}.",
                DataWarning,
                stacklevel=2,
            )
        return list(compress(entries, ~is_fitted))

    def make_empty_split_error(self, split: str) -> DataError:
        message = f"{self.root}: the {split} split has no photos that can be used."
        hint = 'Add a test directory, score split="val", or use cross_validate.'
        return DataError(f"{message} {hint}" if split == "test" else message)

    def train_dataloader(self) -> Any:
        return self._make_loader("train")

    def val_dataloader(self) -> Any:
        return self._make_loader("val")

    def test_dataloader(self) -> Any:
        return self._make_loader("test")

    def predict_dataloader(self) -> Any:
        """Return batches of the test photos' paths, so that results have their full sizes."""
        paths: Any = [sample.path for sample in self.samples("test")]
        return DataLoader(paths, batch_size=self.batch_size, collate_fn=list)

    def teardown(self, stage: str) -> None:
        self.trainer = None  # or later DataLoaders would still serve this run's model

    def on_exception(self, exception: BaseException) -> None:
        self.trainer = None

    def _read_catalog(
        self,
        encoding: str | None,
        rename: Mapping[str, str | None] | None,
        groups: building.Groups | None,
        skip_bad: bool,
        unlabelled_photos: str | os.PathLike[str] | None,
    ) -> Catalog:
        log = ValidationLog()
        files = FileIndex(self.root, log, encoding)
        directory = None if unlabelled_photos is None else Path(unlabelled_photos).expanduser()
        unlabelled_paths = _list_unlabelled_photos(directory, files) if directory else []
        files.labelled_photos.update(unlabelled_paths)  # or a reader could take them as healthy
        if not (records := self.read(files)) and not files.photos:
            raise DataError([f"{self.root}: holds no photos. {_ROOT_HINT}", *log.errors])
        if not records:
            raise DataError(log.errors or self._describe_missing_labels(files))
        for record in records:
            record.split = files.listed_splits.get(record.photo_path, record.split)
        labelled_paths = {path for r in records for path in (r.photo_path, r.label_path)}
        if rename:
            records = self._filter_renamed(validation.rename_classes(records, rename, files))
        catalog = building.build_catalog(
            self.root,
            records,
            log,
            class_names=self._class_order,
            groups=groups,
            label_frame=self.label_frame,
        )
        if directory:
            paths = [path for path in unlabelled_paths if path not in labelled_paths]
            catalog = building.add_unlabelled_photos(catalog, directory, paths)
        log.raise_or_warn(skip_bad and bool(catalog.entries))
        return catalog

    def _filter_renamed(self, records: list[LabelRecord]) -> list[LabelRecord]:
        return records

    def _describe_missing_labels(self, files: FileIndex) -> str:
        suggestion = recognise.suggest_data_module(files)
        if suggestion is None and len({photo.parent for photo in files.photos}) > 1:
            suggestion = "ImageFolderDataModule"
        hint = f" {_ROOT_HINT}" * (self.root.name.lower() in layout.PHOTO_DIRECTORY_NAMES)
        hint = f" It looks like a directory for {suggestion}." if suggestion else hint
        return f"{self.root}: {type(self).__name__} finds no labelled photos here.{hint}"

    def _set_catalog(self, catalog: Catalog) -> None:
        self.catalog, self.root, self.trainer = catalog, catalog.root, None

    def _copy_with_catalog(self, catalog: Catalog) -> Self:
        """Return a copy, because the constructor of a user's subclass may take any arguments."""
        data = copy.copy(self)
        data._set_catalog(catalog)
        return data

    @property
    def _is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _make_dataset(self, split: str, request: DataRequest) -> Any:
        raise NotImplementedError

    def _draw_target(self, image: Image.Image, target: Any) -> Image.Image:
        raise NotImplementedError

    def _select_entries(self, split: str, request: DataRequest) -> list[Entry]:
        if not (entries := self.held_out(split, request)) and split != "val":
            raise self.make_empty_split_error(split)
        return entries

    def _get_dataset_arguments(
        self, split: str, entries: Sequence[Entry], **info: Any
    ) -> tuple[list[Sample], DatasetInfo, float]:
        """Return the `samples`, `info` and `cache_bytes` that every dataset takes."""
        metadata = dict.fromkeys(entry.metadata for entry in entries)  # a photo may have many crops
        return (
            [entry.sample for entry in entries],
            DatasetInfo(self.class_names, make_fingerprints(stack_features(metadata)), **info),
            self.cache_gb * 1e9 * _CACHE_FRACTIONS[split],
        )

    def _make_augmenter(
        self,
        split: str,
        make_defaults: Callable[[], list[Any]] = make_default_transforms,
        with_boxes: bool = False,
    ) -> Augmenter | None:
        if split != "train" or not self.augment:
            return None
        return Augmenter(make_defaults() if self.augment is True else self.augment, with_boxes)

    def _make_loader(self, split: str) -> Any:
        """Return the DataLoader for the running model's request, or Lightning's [] for none."""
        model = self.trainer and self.trainer.lightning_module
        request = getattr(model, "make_data_request", DataRequest)()
        if type(self).dataset is not PhotoDataModule.dataset:  # an override expects whole images
            request = replace(request, leaf_extractor=None, encoder=None, size_divisor=None)
        try:
            self._request = request
            dataset = self.dataset(split)
        finally:
            del self._request
        if not len(dataset):
            return []
        options = get_worker_options(
            dataset, split, self.batch_size, self.num_workers, self.trainer
        )
        return self._batch_dataset(dataset, split, batch_size=self.batch_size, **options)

    def _batch_dataset(self, dataset: Any, split: str, **options: Any) -> DataLoader[Any]:
        return DataLoader(dataset, shuffle=split == "train", **options)


def _list_unlabelled_photos(directory: Path, dataset_files: FileIndex) -> list[Path]:
    """Return the photos in `directory`, each under its path in the dataset if it has one."""
    files = FileIndex(directory.absolute())
    if not (paths := [path for path in files.photos if not files.is_mask(path)]):
        raise DataError(f"{directory}: holds no photos. Correct unlabelled_photos=, or omit it.")
    parents = {parent.resolve(): parent for parent in {p.parent for p in dataset_files.photos}}
    return [parents.get(path.parent.resolve(), path.parent) / path.name for path in paths]
