"""A table of predictions, as `to_csv` writes it and pandas reads it, looked up by photo."""

import io
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pandas as pd

from leafspot._utils.text import escape_formula, normalise_name
from leafspot.data.modules.base import PhotoDataModule
from leafspot.errors import DataError
from leafspot.images.names import match_photo_names
from leafspot.results import BOX_COLUMNS
from leafspot.structures import Task

_DETECTION_COLUMNS = ["score", *BOX_COLUMNS]
_PROBABILITY_PREFIX = "probability "

type ClassIndex = dict[Hashable, list[str]]


def make_table_predictor(
    table: pd.DataFrame, data: PhotoDataModule, split: str, task: Task
) -> Callable[[Any], Any]:
    """Return a function from a photo to its prediction. Only a detector's table may lack one."""
    has_boxes, has_masks = task is Task.LESION_DETECTION, task is Task.LEAF_SEGMENTATION
    required = ["percent"] if has_masks else ["name", *_DETECTION_COLUMNS * has_boxes]
    table = _normalise_table(table, required)
    rows_by_path = _group_rows_by_photo(table, data, split)
    class_index = _index_classes(data.class_names)

    def predict_photo(photo: Any) -> Any:
        rows = rows_by_path.get(str(photo), table[:0])
        if errors := [error for error in rows.get("error", ()) if not _is_blank(error)]:
            raise DataError(f"{photo}: the table has an error for it: {errors[0]}")
        if has_boxes:
            return _read_detections(photo, rows, class_index)
        if len(rows) != 1:
            raise DataError(f"{photo}: has {len(rows)} rows in the table of predictions, not one.")
        row = rows.iloc[0]
        return float(row["percent"]) if has_masks else _read_diagnosis(photo, row, class_index)

    return predict_photo


def _normalise_table(table: pd.DataFrame, required: Sequence[str]) -> pd.DataFrame:
    """Check the columns, drop blank rows, and convert the numeric columns."""
    table = table.reset_index(drop="path" not in table.index.names or "path" in table)
    table = table.rename(columns=lambda column: normalise_name(str(column)))
    if missing := [column for column in ("path", *required) if column not in table]:
        raise DataError(f"The table of predictions lacks the columns {missing}: {list(table)}.")
    probability_columns = [c for c in table.columns if c.startswith(_PROBABILITY_PREFIX)]
    columns = ["path", *required, *probability_columns, *table.columns.intersection(["error"])]
    table = table[columns].astype(object).map(_unescape_cell)
    table = table[~table.map(_is_blank).all(axis=1)]
    if table.columns.has_duplicates:
        raise DataError(f"The table of predictions repeats a column: {list(table)}.")
    if (lacks_path := table["path"].map(_is_blank)).any():
        raise DataError(f"Row {lacks_path.idxmax()} of the table of predictions has no path.")
    for column in table.columns.difference(["path", "name", "error"]):
        try:
            table[column] = pd.to_numeric(table[column]).astype(float)
        except (TypeError, ValueError) as error:
            raise DataError(f"Column {column!r} of the predictions: {error}.") from error
    return table


def _unescape_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return value[1:] if escape_formula(value[1:]) == value else value.strip()


def _is_blank(value: Any) -> bool:
    return pd.isna(value) or value == ""


def _group_rows_by_photo(
    table: pd.DataFrame, data: PhotoDataModule, split: str
) -> dict[str, pd.DataFrame]:
    groups = list(table.groupby("path", sort=False))
    paths = list(dict.fromkeys(str(sample.path) for sample in data.samples()))
    indices = match_photo_names(paths, [name for name, _ in groups], required=False)
    rows_by_path = {path: groups[i][1] for path, i in zip(paths, indices, strict=True) if i >= 0}
    samples = data.samples(split)
    absent_names = [s.path.name for s in samples if str(s.path) not in rows_by_path]
    unknown_names = [str(groups[i][0]) for i in sorted(set(range(len(groups))) - set(indices))]
    if absent_names and len(absent_names) == len(samples):
        raise DataError(
            f"The table names no photo of the {split} split of {data.root}, such as "
            f"{absent_names[0]}. Its first paths are {table['path'].head(3).tolist()}."
        )
    if absent_names and unknown_names:  # a misspelt path would score as having no detections
        raise DataError(
            f"The table has no rows for {len(absent_names)} {split} photos, such as "
            f"{absent_names[0]}, and has {len(unknown_names)} paths that are not in {data.root}, "
            f"such as {unknown_names[0]}. Correct those paths, or drop their rows."
        )
    return rows_by_path


def _index_classes(class_names: Sequence[str]) -> ClassIndex:
    """Key each class by its name, and by its value after `read_csv`: NaN for `NA`, 1 for `01`."""
    text = pd.DataFrame([class_names]).to_csv(index=False, header=False)
    parsed = pd.read_csv(io.StringIO(text), header=None, skip_blank_lines=False).astype(object)
    index: ClassIndex = {}
    for name, value in zip(class_names, parsed.iloc[0], strict=True):
        for key in {_get_cell_key(name), _get_cell_key(value)}:
            index.setdefault(key, []).append(name)
    return index


def _get_cell_key(value: Any) -> Hashable:
    return normalise_name(value) if isinstance(value, str) else None if pd.isna(value) else value


def _read_class_name(photo: Any, value: Any, class_index: ClassIndex) -> str:
    matches = class_index.get(_get_cell_key(value), [])
    if len(matches) > 1:
        raise _make_ambiguity_error(photo, value, matches)
    if not matches and _is_blank(value):
        raise DataError(f"{photo}: has a box without a name in the table of predictions.")
    return matches[0] if matches else str(value)


def _make_ambiguity_error(photo: Any, value: Any, meanings: Sequence[str]) -> DataError:
    return DataError(
        f"{photo}: the name {value} in the table of predictions could mean any of {meanings}. "
        "Read names as text: pandas.read_csv(path, dtype=str, keep_default_na=False)."
    )


def _read_detections(photo: Any, rows: pd.DataFrame, class_index: ClassIndex) -> dict[str, Any]:
    has_name = ~rows["name"].map(_is_blank).astype(bool)
    rows = rows[has_name | rows[_DETECTION_COLUMNS].notna().any(axis=1)]
    return {
        "boxes": rows[list(BOX_COLUMNS)].to_numpy(copy=True),
        "scores": rows["score"].to_numpy(copy=True),
        "labels": [_read_class_name(photo, value, class_index) for value in rows["name"]],
    }


def _read_diagnosis(photo: Any, row: pd.Series, class_index: ClassIndex) -> Any:
    """Return probabilities by name, a name, or None for a photo without a leaf."""
    probabilities = {
        column.removeprefix(_PROBABILITY_PREFIX): row[column]
        for column in row.index
        if column.startswith(_PROBABILITY_PREFIX)
    }
    matches = class_index.get(_get_cell_key(row["name"]), [])
    if _is_blank(row["name"]) and all(map(pd.isna, probabilities.values())):
        if matches and not probabilities:
            raise _make_ambiguity_error(photo, row["name"], [*matches, "no leaf"])
        return None
    if not probabilities:
        return _read_class_name(photo, row["name"], class_index)
    best_probability = max(probabilities.values())
    if not _is_blank(row["name"]) and not any(
        probabilities.get(normalise_name(name), -1) >= best_probability for name in matches
    ):
        raise DataError(
            f"{photo}: the name {row['name']!r} is not a class of the data with the highest of "
            f"the table's probabilities, {probabilities}. To score names alone, drop those columns."
        )
    return probabilities
