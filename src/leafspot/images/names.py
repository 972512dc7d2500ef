"""Matching of photo paths to the names in a user's table."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath

from leafspot.errors import DataError


def match_photo_names(
    paths: Iterable[str],
    names: Iterable[object],
    table: str = "the table",
    *,
    required: bool = True,
    allow_shared_rows: bool = False,
) -> list[int]:
    """Return the index into `names` of each path's only match, or -1 if none is `required`.

    A name may omit the suffix and leading directories. `table` describes `names` in errors.
    """
    indices_by_key = defaultdict(list)
    for index, name in enumerate(names):
        # pandas reads a column of integers with missing values as floats.
        text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
        indices_by_key[_split_path(text)].append(index)
    indices, problems, index_to_path = [], [], dict[int, str]()
    for path in paths:
        matches = next(filter(None, map(indices_by_key.get, _iterate_keys(path))), [])
        indices.append(index := matches[0] if matches else -1)
        if len(matches) > 1:
            problems.append(f"{path}: has {len(matches)} rows in {table}. Keep one.")
        elif not matches and required:
            problems.append(f"{path}: has no row in {table}. Add one, or exclude the photo.")
        elif matches and not allow_shared_rows and index_to_path.setdefault(index, path) != path:
            problems.append(
                f"{path}: shares a row of {table} with {index_to_path[index]}. Include their "
                "directories in the names."
            )
    if problems:
        raise DataError(problems)
    return indices


def _split_path(path: str) -> tuple[str, ...]:
    return PureWindowsPath(unicodedata.normalize("NFC", path).strip().casefold()).parts


def _iterate_keys(path: str) -> Iterator[tuple[str, ...]]:
    """Yield the split names that may refer to `path`, the most specific first."""
    if os.pardir in (components := _split_path(path)):
        yield components
    *directories, name = _split_path(os.path.abspath(path))
    stem = os.path.splitext(name)[0]
    names = [name, stem, str(int(stem)) if stem.isdecimal() else stem]  # spreadsheets drop zeros
    for start in range(len(directories) + 1):
        yield from ((*directories[start:], name) for name in names)
