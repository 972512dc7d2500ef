"""Enumeration of the photos in a path, a directory or an iterable."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from leafspot.errors import DataError, check_type
from leafspot.images.decoding import Photo, load_pixels

type Source = str | os.PathLike[str] | Photo | Iterable[Source]

RESULT_SUFFIX = ".result.jpg"  # of the images that `predict_to_csv` writes
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"),
    *(".heic", ".heif", ".tif", ".tiff", ".bmp", ".gif"),
}
_SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "@eaDir",
    "lost+found",
    "System Volume Information",
    "$RECYCLE.BIN",
}


def list_files(directory: Path) -> list[Path]:
    """Return all files below `directory`, sorted, except hidden files and system directories.

    Result images are excluded too, so that a second run does not read them as photos.
    An unreadable directory or a broken link raises `DataError`, as either may hide photos or
    labels. A broken link to a photo is listed, and fails like any other unreadable photo.
    """
    files: list[Path] = []
    errors: list[OSError] = []
    visited = set()
    for parent, children, names in directory.walk(on_error=errors.append, follow_symlinks=True):
        if (real_path := parent.resolve()) in visited:  # a cycle of links
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(c for c in children if c[0] != "." and c not in _SYSTEM_DIRECTORIES)
        files += [
            parent / name
            for name in sorted(names)
            if name[0] != "." and not name.endswith(RESULT_SUFFIX)
        ]
    problems = [f"{error.filename}: cannot be listed ({error.strerror})." for error in errors] + [
        f"{file}: is a broken link to {file.readlink()}. Restore its target, or remove the link."
        for file in files
        if not is_photo(file) and file.is_symlink() and not file.exists()
    ]
    if problems:
        raise DataError(problems)
    return files


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def iterate_photos(source: Source) -> Iterator[Photo]:
    """Yield the photos in a path, directory, image, array, tensor, batch, or a nesting of these."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not (paths := list(filter(is_photo, list_files(path))) if path.is_dir() else [path]):
            raise DataError(f"{path}: the directory holds no photos.")
        yield from paths
    elif isinstance(source, Image.Image | np.ndarray | Tensor):
        yield from [source] if isinstance(source, Image.Image) or source.ndim != 4 else source
    else:
        is_collection = isinstance(source, Iterable) and not isinstance(source, bytes)
        check_type(is_collection, source, "a path, PIL image, array or tensor")
        for item in source:
            yield from iterate_photos(item)


def list_photos(source: Source) -> list[Photo]:
    """Return all of `iterate_photos(source)`, copied if `source` may reuse a buffer."""
    photos = iterate_photos(source)
    return list(map(copy_photo, photos) if is_lazy_source(source) else photos)


def is_lazy_source(source: Source) -> bool:
    """Return whether `source` makes photos on demand, so that each may overwrite the previous."""
    if isinstance(source, list | tuple):
        return any(map(is_lazy_source, source))
    return not isinstance(source, str | os.PathLike | Image.Image | np.ndarray | Tensor)


def copy_photo(photo: Photo) -> Photo:
    """Return a photo that shares no memory with `photo`."""
    if isinstance(photo, Image.Image):
        return Image.fromarray(load_pixels(photo)[0])  # `copy` would lose the file's bit depth
    if isinstance(photo, Tensor):
        return photo.detach().to("cpu", copy=True)
    return photo if isinstance(photo, Path) else photo.copy()
