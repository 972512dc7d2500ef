"""Atomic writes: after a kill or a full disk, a file is wholly the old one or the new one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_JOURNAL = ".leafspot-pending"


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` when the block ends without error.

    A symbolic link is followed, and an existing file's permissions are kept.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # a pipe or device cannot be replaced
        yield path
        return
    path = path.resolve()
    with _make_staging_directory(path.parent) as staging_directory:
        yield (temporary_path := staging_directory / path.name)
        _prepare_replacement(temporary_path, path)
        temporary_path.replace(path)


@contextmanager
def write_files_atomically(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty directory, whose files and subdirectories are then merged into `directory`.

    Nothing is replaced until every file is written. One rename then commits them all to a journal,
    which `get_committed_path` reads and the next call completes if the process is killed.
    """
    directory = Path(directory).expanduser()
    complete_pending_write(directory)
    with _make_staging_directory(directory) as staging_directory:
        yield staging_directory
        for name in _list_relative_paths(staging_directory):
            _prepare_replacement(staging_directory / name, directory / name)
        staging_directory.rename(directory / _JOURNAL)
    complete_pending_write(directory)


def get_committed_path(directory: Path, name: str) -> Path:
    """Return the latest version of a file written by `write_files_atomically`."""
    pending = directory / _JOURNAL / name
    return pending if pending.exists() else directory / name


@contextmanager
def _make_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory on the file system of `parent`, so that a rename is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory("", ".leafspot-", parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def _prepare_replacement(source: Path, destination: Path) -> None:
    with source.open("r+b") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on no content
    if destination.exists():
        destination.open("ab").close()  # fails if it is read-only, or open in a spreadsheet
        shutil.copymode(destination, source)


def complete_pending_write(directory: Path) -> bool:
    """Apply the journal of `write_files_atomically`, and return whether `directory` had one."""
    journal = directory / _JOURNAL
    if not journal.exists():
        return False
    for name in _list_relative_paths(journal):
        destination = (directory / name).resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        (journal / name).move(destination)
    shutil.rmtree(journal, ignore_errors=True)
    return True


def _list_relative_paths(directory: Path) -> list[Path]:
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def get_file_stamp(path: Path) -> str | None:
    """Return a string that changes when the file is modified, or None if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
