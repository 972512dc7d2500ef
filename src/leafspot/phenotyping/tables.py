"""Results as pandas tables and CSV files."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from leafspot._utils.files import write_atomically
from leafspot._utils.text import CSV_ENCODING, escape_formula
from leafspot.errors import DataError, DataWarning, LeafspotError, check_type
from leafspot.images.names import match_photo_names
from leafspot.phenotyping.columns import USER_COLUMN_SUFFIX, get_column, normalise_header
from leafspot.results import Result

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")  # which pandas infers


def to_table(
    results: Iterable[Result], join: pd.DataFrame | None = None, on: str = "photo"
) -> pd.DataFrame:
    """Return results as a table, with a row for each lesion, leaf or photo, by type of result.

    Args:
        results: Of any model.
        join: Your own table with a row for each photo, such as its plot and date. Its columns are
            added to that photo's rows. One that is named like a result's column gets the suffix
            ` (yours)`, except `leaf`: yours keeps that name, and ours becomes `leaf_number`.
        on: The column of `join` that names the photo, with or without its suffix and directories.

    Returns:
        The `rows()` of each result, so at least one for each photo. The column `path` holds the
        photo's file, or its index if it came from memory.

    Raises:
        DataError: If a photo does not match exactly one row of `join`. A row that matches no photo
            gives a `DataWarning`.

    Examples:
        >>> import pandas as pd
        >>> plan = pd.DataFrame({"photo": [path.stem for path in photos], "plot": ["A", "B"]})
        >>> leafspot.to_table(classifier.predict(photos), plan)["plot"].tolist()
        ['A', 'B']
    """
    results = list(results)
    source_indices = [result.source_index for result in results]
    is_single_call = None not in source_indices and len(set(source_indices)) == len(source_indices)
    rows = [
        {"path": str(result.path or (result.source_index if is_single_call else position))} | row
        for position, result in enumerate(results)
        for row in result.rows()
    ]
    table = pd.DataFrame(rows) if rows else pd.DataFrame({"path": []})
    if join is None:
        return table
    check_type(isinstance(join, pd.DataFrame), join, "join as a DataFrame, as from read_csv(path)")
    names = get_column(join, on).reset_index(drop=True)
    if "leaf" in map(normalise_header, join.columns):
        table = table.rename(columns={"leaf": "leaf_number"})
    join = join.rename(columns={name: f"{name}{USER_COLUMN_SUFFIX}" for name in table.columns})
    paths = list(dict.fromkeys(table["path"]))
    row_indices = dict(zip(paths, match_photo_names(paths, names), strict=True))
    if unused := names.drop(list(row_indices.values())).dropna().tolist():
        message = f"{len(unused)} rows of the table have no photo (first: {unused[0]})."
        if not is_single_call and not all(result.path for result in results):
            raise DataError(
                f"{message} Results from memory and from several calls are numbered by position, "
                "which a skipped photo shifts. Predict all the photos in one call."
            )
        warnings.warn(message, DataWarning, stacklevel=2)
    return table.join(
        join.iloc[[row_indices[path] for path in table["path"]]].reset_index(drop=True)
    )


def to_csv(
    results: Iterable[Result] | pd.DataFrame | pd.Series, path: str | os.PathLike[str]
) -> None:
    """Write a CSV file atomically, with text escaped so that a spreadsheet evaluates none of it.

    Args:
        results: Results, as for `to_table`, or any table. Its index is written too, unless it is
            unnamed row numbers.
        path: Ends in `.csv` or `.txt`, optionally followed by `.gz`, `.bz2`, `.xz` or `.zip`.

    Raises:
        LeafspotError: If `path` has the suffix of another format.

    Examples:
        >>> import pandas as pd
        >>> leafspot.to_csv(classifier.predict(photos), "results.csv")
        >>> pd.read_csv("results.csv").columns[:4].tolist()
        ['path', 'name', 'probability', 'unsure']
    """
    path = Path(path)
    check_csv_suffix(path.with_suffix("") if path.suffix in _COMPRESSION_SUFFIXES else path)
    results = results.to_frame() if isinstance(results, pd.Series) else results
    table = results if isinstance(results, pd.DataFrame) else to_table(results)
    if table.index.names != [None] or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(allow_duplicates=True)
    escaped = table.astype(object).map(escape_formula).rename(columns=escape_formula)
    with write_atomically(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, encoding=CSV_ENCODING, errors="surrogateescape")


def check_csv_suffix(path: Path) -> None:
    """Reject the suffix of another format, by which programs would choose the wrong parser."""
    if path.suffix.lower() not in ("", ".csv", ".txt"):
        raise LeafspotError(
            f"{path}: the output is CSV text, so name it .csv, not {path.suffix}. For other "
            "formats use pandas, as in to_table(results).to_excel(path)."
        )
