"""Writing a report's files, in place of those of the previous report."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from leafspot._utils.display import Table
from leafspot._utils.files import write_atomically, write_files_atomically
from leafspot.errors import LeafspotError
from leafspot.phenotyping.tables import to_csv


@contextmanager
def replace_saved_files(output_directory: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """Yield an empty directory, whose files then replace those of the last save of this `kind`."""
    directory = Path(output_directory).expanduser()
    manifest = directory / f".{kind}-files"
    with write_files_atomically(directory) as staging_directory:
        yield staging_directory
        new_names = {path.name for path in staging_directory.iterdir()}
        listed_names = manifest.read_text().splitlines() if manifest.exists() else []
        old_names = {path.name for path in directory.iterdir() if path.name in listed_names}
        if conflicts := sorted(n for n in new_names - old_names if (directory / n).exists()):
            raise LeafspotError(
                f"{directory}: saving would overwrite {conflicts}, which no {kind} wrote. "
                "Choose another directory."
            )
        # Stale files stay listed until they are deleted, so the next save deletes them if need be.
        (staging_directory / manifest.name).write_text("\n".join(sorted(new_names | old_names)))
    if stale_names := old_names - new_names:
        for name in stale_names:
            (directory / name).unlink()
        with write_atomically(manifest) as temporary_path:
            temporary_path.write_text("\n".join(sorted(new_names)))


def write_tables(tables: Iterable[Table], directory: Path) -> None:
    """Write a CSV file for each table that has rows."""
    for title, columns, rows in tables:
        if rows:
            table = pd.DataFrame(rows, columns=list(columns), dtype=object)
            to_csv(table, directory / f"{title.lower().replace(' ', '_')}.csv")


def write_json(document: Any, path: Path) -> None:
    """Write `document` with null in place of NaN, which JSON lacks."""
    strict = json.loads(json.dumps(document), parse_constant=lambda _: None)
    path.write_text(json.dumps(strict, ensure_ascii=False, indent=2), "utf-8", "backslashreplace")
