"""A dataset's directory: its files, its splits, and the photo that each label file refers to."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from leafspot._utils.files import complete_pending_write
from leafspot.data.formats.layout import (
    MASK_STEM_SUFFIX,
    Directories,
    StemIndex,
    count_common_prefix,
    find_split_directories,
    is_mask_directory,
    is_photo_directory,
    normalise_stem,
)
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.errors import DataError
from leafspot.images.sources import SUFFIXES, list_files
from leafspot.structures import LabelRecord

MISSING_PHOTO_MESSAGE = "has no photo. Restore the photo, or remove this file."
_TRAINER_OUTPUT = {("runs", task) for task in ("detect", "segment", "classify", "train", "val")}
_CAMERA_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")


class FileIndex:
    """The files below a dataset's root, listed once. `read_labels` receives one.

    Args:
        root: The dataset's directory.
        log: Collects repairs, exclusions and errors; a new one by default.
        encoding: The encoding of the label files, if it is not UTF-8.

    Attributes:
        files: Every file, except hidden ones and system files.
        photos: The image files.
        listed_splits: The split of each photo that a list names. It overrides directory names.
        declared_class_names: The classes that the files declare, whether or not a label uses them.
        labelled_photos: Photos that have a label file. If it is broken, they are still not healthy.

    Raises:
        DataError: `root` is not a directory, or a directory below it cannot be listed.

    Examples:
        >>> file_index = leafspot.FileIndex(root)
        >>> label_path = file_index.list_by_suffix(".xml")[0]
        >>> label_path.name, file_index.find_labelled_photo(label_path).name
        ('leaf_0000.xml', 'leaf_0000.jpg')
    """

    def __init__(
        self, root: Path, log: ValidationLog | None = None, encoding: str | None = None
    ) -> None:
        if not root.is_dir():
            raise DataError(f"{root}: there is no such directory.")
        self.root, self.log, self.encoding = root, log or ValidationLog(), encoding
        self._depth, files = len(root.parts), _list_committed_files(root)
        self.files = [f for f in files if self.get_directories(f)[:2] not in _TRAINER_OUTPUT]
        self._suffixes = [file.suffix.lower() for file in self.files]
        self.set_photos(self.list_by_suffix(*SUFFIXES))
        self.listed_splits: dict[Path, str] = {}
        self.declared_class_names: set[str] = set()
        self.labelled_photos: set[Path] = set()
        self.split_directories = find_split_directories(set(map(self.get_directories, self.files)))
        self._common_depth = count_common_prefix(set(map(self.get_directories, self.photos)))
        self._stems = {normalise_stem(photo.stem) for photo in self.photos}
        for path in self.list_by_suffix(*_CAMERA_RAW_SUFFIXES):
            if not self.has_photo_stem(path.stem):
                self.log.record_exclusion("camera RAW files, which need exporting as JPEG", path)

    def set_photos(self, photos: list[Path]) -> None:
        """Restrict the images that label files may refer to."""
        self.photos = photos
        self._stem_index = StemIndex((self.get_directories(photo), photo) for photo in photos)

    def list_by_suffix(self, *suffixes: str) -> list[Path]:
        """Return the files with one of the lower-case `suffixes`, such as `".csv"`, in any case."""
        return [
            f for f, suffix in zip(self.files, self._suffixes, strict=True) if suffix in suffixes
        ]

    def get_directories(self, path: Path) -> Directories:
        """Return the names of the directories between `root` and the file `path`."""
        return path.parts[self._depth : -1]

    def get_split(self, path: Path) -> str | None:
        """Return the split that the innermost split directory of `path` denotes, if it has one."""
        splits = map(self.split_directories.get, reversed(self.get_directories(path)))
        return next(filter(None, splits), None)

    def has_photo_stem(self, stem: str) -> bool:
        """Return whether an image has this stem, up to case, Unicode form and %-escapes."""
        return normalise_stem(stem) in self._stems

    def is_mask(self, path: Path, photo_directories: Directories = ()) -> bool:
        """Return whether an image's name or directories, except `photo_directories`, say so."""
        names = self.get_directories(path)[self._common_depth :]
        stem, suffix_count = MASK_STEM_SUFFIX.subn("", path.stem)
        in_mask_directory = is_mask_directory(tuple(n for n in names if n not in photo_directories))
        return in_mask_directory or (suffix_count > 0 and self.has_photo_stem(stem))

    def find_labelled_photo(self, label_path: Path, declared_name: str = "") -> Path | None:
        """Find the photo of a label file, and add it to `labelled_photos`.

        Args:
            label_path: A file that labels one photo. Its stem is tried first.
            declared_name: The photo's name or path according to the file's content.

        Raises:
            DataError: Two photos match equally well.
        """
        directories, split = self.get_directories(label_path), self.get_split(label_path)
        declared_name = PureWindowsPath(declared_name).name
        for name in filter(None, (label_path.stem, declared_name)):
            if photo := self._find_photo(directories, name, declared_name, split, recursive=False):
                self.labelled_photos.add(photo)
                return photo
        return None

    def find_listed_photo(
        self, name: str, list_path: Path, split: str | None = None
    ) -> Path | None:
        """Find a photo that is one of several in a list or label file.

        Args:
            name: The photo's stem, name or path, which may be partial or from another machine.
            list_path: The file that names it.
            split: If given, the directories of other splits are not searched.

        Raises:
            DataError: Two photos match equally well.
        """
        path, directories = PureWindowsPath(name), self.get_directories(list_path)
        for directory in path.parts[:-1]:
            directories = directories[:-1] if directory == ".." else (*directories, directory)
        return self._find_photo(directories, path.name, path.name, split, recursive=True)

    def _find_photo(
        self, directories: Directories, key: str, name: str, split: str | None, recursive: bool
    ) -> Path | None:
        """Try `key` as a stem, as `a.png` is that of `a.png.jpg`, and then as a file name."""
        stem, suffix = os.path.splitext(key)
        photo = self._find_by_stem(directories, key, name, split, recursive)
        if photo is None and suffix.lower() in SUFFIXES:
            return self._find_by_stem(directories, stem, key, split, recursive)
        return photo

    def _find_by_stem(
        self, directories: Directories, stem: str, name: str, split: str | None, recursive: bool
    ) -> Path | None:
        candidates = [
            photo
            for photo in self._stem_index.find_photos(directories, stem, recursive)
            if split in (None, self.get_split(photo) or split)
            and (MASK_STEM_SUFFIX.search(stem) or not self.is_mask(photo, directories))
        ]

        def rank_photo(photo: Path) -> tuple[bool, ...]:
            names = self.get_directories(photo)
            return (
                photo.stem == stem,
                names == directories,
                photo.name == name,
                is_photo_directory(names),
            )

        if len(candidates) > 1:
            candidates.sort(key=rank_photo, reverse=True)
            if rank_photo(candidates[0]) == rank_photo(candidates[1]):
                raise DataError(f"could mean {candidates[0]} or {candidates[1]}. Rename one.")
        return next(iter(candidates), None)

    def list_unlabelled_photos(self, records: Sequence[LabelRecord], anywhere: bool) -> list[Path]:
        """Return the photos without a label file, and log the other unused images.

        Args:
            records: The labelled photos.
            anywhere: If those are all in `images` directories, whether to look outside them too.
        """
        record_directories = {self.get_directories(record.photo_path) for record in records}
        anywhere = anywhere or not all(map(is_photo_directory, record_directories))
        for path in self.log.unusable_paths:  # parsing failed before the photo was registered
            with suppress(DataError):
                self.find_labelled_photo(path)
        labelled, photos = self.labelled_photos | {record.photo_path for record in records}, []
        for photo in (photo for photo in self.photos if photo not in labelled):
            directories = self.get_directories(photo)
            if self.is_mask(photo, directories if directories in record_directories else ()):
                self.log.record_repair("mask, not used", photo)
            elif anywhere or is_photo_directory(directories):
                photos.append(photo)
            else:
                self.log.record_exclusion("images outside the photo directories", photo)
        return photos


def _list_committed_files(root: Path) -> list[Path]:
    """Finish a killed `write_labels` first: photos without their labels would read as healthy."""
    files = list_files(root)
    parents = {root, *map(Path, set(map(os.path.dirname, files)))}
    directories = parents | {ancestor for parent in parents for ancestor in parent.parents}
    return list_files(root) if sum(map(complete_pending_write, directories)) else files
