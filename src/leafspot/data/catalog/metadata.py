"""Decode each photo of a dataset once, and cache its metadata on disk."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leafspot._utils.files import get_file_stamp
from leafspot._utils.parallel import read_ahead, track_progress
from leafspot.data.duplicates.cache import load_arrays, save_arrays
from leafspot.data.duplicates.features import FEATURES_DTYPE, THUMBNAIL_AREA, extract_features
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.errors import DataError
from leafspot.images.conversion import Size, fit_size
from leafspot.images.decoding import open_photo


class ImageMetadata(NamedTuple):
    """What a DataModule records of a photo when it first decodes it. `size` is (width, height)."""

    stamp: str | None
    size: Size
    orientation: int
    digest: bytes
    features: bytes  # one `FEATURES_DTYPE` record
    thumbnail: bytes


def read_photos[T](
    read: Callable[[Path], T], paths: Sequence[Path], log: ValidationLog, description: str
) -> Iterator[tuple[Path, T]]:
    """Yield each path with `read(path)`, which runs in threads. Failures are errors in `log`."""
    results = track_progress(read_ahead(read, paths), len(paths), description)
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, DataError):
            log.record_unreadable_photo(result)
        else:
            yield path, result


def read_image_metadata(
    root: Path, paths: Sequence[Path], log: ValidationLog
) -> dict[Path, ImageMetadata]:
    """Return the metadata of the readable `paths`, in order. The others are errors in `log`."""
    cached = _load_index(cache_key := str(root.resolve()))
    valid = {p: cached[p] for p in paths if p in cached and cached[p].stamp == get_file_stamp(p)}
    new_paths = [path for path in paths if path not in valid]
    if new := dict(read_photos(_compute_metadata, new_paths, log, "Checking photos")):
        _save_index(cache_key, {p: m for p, m in cached.items() if get_file_stamp(p)} | new)
    return {p: metadata for p in paths if (metadata := valid.get(p) or new.get(p))}


def stack_features(photos: Iterable[ImageMetadata]) -> np.ndarray:
    return np.frombuffer(b"".join(photo.features for photo in photos), FEATURES_DTYPE)


def has_changed(path: Path, metadata: ImageMetadata) -> bool:
    """Return whether the file no longer has the content that `metadata` describes."""
    stamp = get_file_stamp(path)
    return stamp is None or (stamp != metadata.stamp and _compute_digest(path) != metadata.digest)


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _compute_metadata(path: Path) -> ImageMetadata:
    stamp = get_file_stamp(path)
    with open_photo(path) as photo:
        long_side = round((THUMBNAIL_AREA * max(photo.size) / min(photo.size)) ** 0.5)
        pixels = photo.decode(fit_size(photo.size, min(long_side, 1024), enlarge=False))
        digest = _compute_digest(path)
    features, thumbnail = extract_features(pixels)
    return ImageMetadata(
        stamp, photo.size, photo.orientation, digest, features.tobytes(), thumbnail
    )


def _save_index(cache_key: str, index: dict[Path, ImageMetadata]) -> None:
    """Byte strings differ in length, so they are concatenated and stored with their offsets."""
    strings = [
        string
        for path, m in index.items()
        for string in (os.fsencode(path), str(m.stamp).encode(), m.digest, m.features, m.thumbnail)
    ]
    save_arrays(
        cache_key,
        numbers=np.array([(*m.size, m.orientation) for m in index.values()]),
        offsets=np.cumsum([0, *map(len, strings)]),
        content=np.frombuffer(b"".join(strings), np.uint8),
    )


def _load_index(cache_key: str) -> dict[Path, ImageMetadata]:
    if (arrays := load_arrays(cache_key)) is None:
        return {}
    strings = (arrays["content"][a:b].tobytes() for a, b in pairwise(arrays["offsets"].tolist()))
    rows = zip(arrays["numbers"].tolist(), batched(strings, 5, strict=True), strict=True)
    return {
        Path(os.fsdecode(path)): ImageMetadata(stamp.decode(), (width, height), orientation, *blobs)
        for (width, height, orientation), (path, stamp, *blobs) in rows
    }
