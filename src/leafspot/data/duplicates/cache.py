"""The cache on disk. A missing, damaged or unwritable cache only costs time."""

import hashlib
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from leafspot._utils.files import write_atomically

_VERSION = 8  # increment it whenever decoding or the duplicate search changes its results


def get_cache_directory() -> Path:
    """Return `LEAFSPOT_CACHE`, or the user's cache directory. Deleting it loses nothing."""
    directory = Path(os.environ.get("LEAFSPOT_CACHE") or platformdirs.user_cache_dir("leafspot"))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def load_arrays(key: str) -> dict[str, np.ndarray] | None:
    """Return the arrays saved under `key`, or None."""
    with (
        suppress(OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile),
        _get_cache_path(key).open("rb") as file,
    ):
        return dict(np.load(file))
    return None


def save_arrays(key: str, **arrays: Any) -> None:
    with suppress(OSError), write_atomically(_get_cache_path(key)) as temporary_path:
        np.savez(temporary_path, **arrays)


def _get_cache_path(key: str) -> Path:
    digest = hashlib.sha256(os.fsencode(key)).hexdigest()
    return get_cache_directory() / f"{digest[:24]}-{_VERSION}.npz"
