"""Resumable prediction of any number of photos into a CSV file, in constant memory."""

import csv
import hashlib
import io
import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from leafspot._utils.files import get_file_stamp, write_atomically
from leafspot._utils.text import CSV_ENCODING, escape_control_characters, escape_formula
from leafspot.errors import DataError, DataWarning, LeafspotError, check_type
from leafspot.images.sources import RESULT_SUFFIX, Source, iterate_photos
from leafspot.models.digest import compute_digest
from leafspot.phenotyping.tables import check_csv_suffix


def predict_to_csv(
    model: Any,
    source: Source,
    path: str | os.PathLike[str],
    *,
    pictures: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write the rows of `to_table` for each photo, in constant memory.

    Rows are appended to a `.partial` journal, from which `path` is written at the end. After a kill
    or a full disk, the same call predicts only the photos that are new, modified or unfinished. An
    unreadable photo gets a row with its `error`, and a `DataWarning` counts such photos.

    Args:
        model: Any model, or an exported one.
        source: Paths of photos or directories.
        path: The CSV file.
        pictures: A directory for a plot of each result, in the photos' subdirectories.
        overwrite: Replace an existing file at `path`.
        **options: For `model.stream`.

    Returns:
        The path of the CSV file. Its columns are `path`, those of the results, and `error`.

    Raises:
        LeafspotError: If `path` exists, is locked by another process or has another format's
            suffix, or if `source` holds in-memory images.

    Examples:
        >>> path = leafspot.predict_to_csv(detector, photos, "lesions.csv")
        >>> path.read_text("utf-8-sig").splitlines()[0]
        'path,name,score,x1,y1,x2,y2,error'
    """
    check_type(hasattr(model, "stream"), model, "a model, such as load_model(path) returns")
    path, photos = Path(path).expanduser(), _list_photo_paths(source)
    check_csv_suffix(path)
    if path.exists() and not overwrite:
        raise LeafspotError(f"{path}: exists already. Choose another path, or pass overwrite=True.")
    plot_paths = {} if pictures is None else _make_plot_paths(photos, Path(pictures).expanduser())
    model_digest = compute_digest([model], sorted(options.items()))
    journal_path, lock_path = Path(f"{path}.partial"), path.with_name(f".{path.name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(lock_path, timeout=0):
            with journal_path.open("a+b") as file:
                journal = _Journal(file, model_digest, photos, plot_paths)
                failure_count = _predict_remaining_photos(journal, model, options)
                _write_table(journal, path)
            journal_path.unlink()
    except Timeout as error:
        raise LeafspotError(
            f"{path}: another process is writing it. Under DDP, call predict_to_csv on rank 0 "
            "only, or pass each rank a different source and path."
        ) from error
    with suppress(OSError):
        lock_path.unlink()
    if failure_count:
        message = f"{failure_count} photos could not be read. See the error column of {path}."
        warnings.warn(message, DataWarning, stacklevel=2)
    return path


class _Journal:
    """A line of JSON for each finished photo: a key, a checksum, and the photo's rows as JSON.

    The key hashes every input of the rows, so stale rows match no photo. A line that was edited,
    or truncated by a kill or a full disk, is ignored.
    """

    def __init__(
        self, file: BinaryIO, model_digest: str, photos: list[Path], plot_paths: dict[Path, Path]
    ) -> None:
        self.file, self.model_digest, self.plot_paths = file, model_digest, plot_paths
        self.photo_stamps = {photo: get_file_stamp(photo) for photo in photos}  # before decoding
        self.offsets: dict[Path, int] = {}

    def restore_entries(self) -> list[Path]:
        """Index the valid lines of earlier runs. Return the photos that have none."""
        key_to_photo = {self._compute_key(photo): photo for photo in self.photo_stamps}
        offset = self.file.seek(0)
        for line in self.file:
            with suppress(ValueError, LookupError, TypeError):
                key, checksum, payload = json.loads(line)
                if checksum == zlib.crc32(str(payload).encode()):
                    self.offsets[key_to_photo[key]] = offset
            offset += len(line)
        self.file.write(b"\n")  # terminates a truncated line
        return [photo for photo in self.photo_stamps if photo not in self.offsets]

    def append_entry(self, photo: Path, rows: list[dict[str, Any]], *, is_reusable: bool) -> None:
        payload = json.dumps(rows, default=str)
        key = self._compute_key(photo) if is_reusable else None
        self.offsets[photo] = self.file.seek(0, os.SEEK_END)
        self.file.write(f"{json.dumps([key, zlib.crc32(payload.encode()), payload])}\n".encode())
        self.file.flush()

    def iterate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of all photos, in the source's order."""
        for photo in self.photo_stamps:
            self.file.seek(self.offsets[photo])
            rows = json.loads(json.loads(self.file.readline())[-1])
            yield from ({"path": str(photo)} | row for row in rows)

    def _compute_key(self, photo: Path) -> str:
        plot_path = self.plot_paths.get(photo)
        stamps = (self.photo_stamps[photo], plot_path and (plot_path, get_file_stamp(plot_path)))
        inputs = (self.model_digest, photo, photo.absolute(), stamps)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def _predict_remaining_photos(journal: _Journal, model: Any, options: dict[str, Any]) -> int:
    """Append the entries that `journal` lacks. Return the number of unreadable photos."""
    photos, failure_count = journal.restore_entries(), 0
    for photo, result in zip(photos, model.stream(photos, **options), strict=True):
        if isinstance(result, DataError):
            # The failure may be transient, so the next run retries this photo.
            journal.append_entry(photo, [{"error": str(result)}], is_reusable=False)
            failure_count += 1
            continue
        if plot_path := journal.plot_paths.get(photo):
            # Encoded in memory, as Pillow ignores a short write to a file on a full disk.
            result.plot().save(buffer := io.BytesIO(), "JPEG", quality=90)
            with write_atomically(plot_path) as temporary_path:
                temporary_path.write_bytes(buffer.getvalue())
        journal.append_entry(photo, result.rows(), is_reusable=True)
    return failure_count


def _write_table(journal: _Journal, path: Path) -> None:
    """Write the CSV file, with the columns of the first readable photo's result."""
    result_rows = (row for row in journal.iterate_rows() if list(row) != ["path", "error"])
    columns = [*next(result_rows, ["path"]), "error"]
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding=CSV_ENCODING, newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, columns))
        writer.writerows(map(_format_cell, map(row.get, columns)) for row in journal.iterate_rows())


def _format_cell(value: object) -> object:
    """Escape text onto one line, and leave NaN empty as pandas does."""
    if isinstance(value, str):
        return escape_formula(escape_control_characters(value))
    return "" if isinstance(value, float) and math.isnan(value) else value


def _list_photo_paths(source: Source) -> list[Path]:
    paths = []
    for photo in iterate_photos(source):
        if not isinstance(photo, Path):
            raise LeafspotError(
                f"source holds a {type(photo).__name__}, but predict_to_csv takes paths. "
                "For in-memory images, call to_csv(model.predict(source), path)."
            )
        if not photo.name.endswith(RESULT_SUFFIX):  # a glob also matches an earlier run's plots
            paths.append(photo)
    return paths


def _make_plot_paths(photos: list[Path], output_directory: Path) -> dict[Path, Path]:
    root = os.path.commonpath([os.path.abspath(photo.parent) for photo in photos] or ["."])
    return {
        photo: output_directory / f"{os.path.relpath(photo, root)}{RESULT_SUFFIX}"
        for photo in photos
    }
