"""Grades, incidence and disease progress of a field trial, from a table of leaves.

A table has a `percent` column, as `to_table` returns it for severity results. NaN is a photo in
which no leaf was found: it counts as neither healthy nor diseased.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from leafspot.errors import DataError, DataWarning, check_type
from leafspot.phenotyping.columns import (
    USER_COLUMN_SUFFIX,
    check_no_blanks,
    count_days,
    get_column,
    normalise_labels,
)

type Scale = Sequence[float] | Mapping[Any, float] | pd.Series

_COUNT_AND_AREA_COLUMNS = ("lesions", "leaf_area_", "mean_lesion_")  # prefixes in `to_table`


def grade(percent: np.typing.ArrayLike, scale: Scale) -> Any:
    """Return the grade of each percentage: the first whose upper limit it does not exceed.

    Args:
        percent: A number or an array of numbers from 0 to 100, or NaN.
        scale: Each grade's upper limit, as in `{0: 0, 1: 5, 3: 25, 5: 50, 7: 100}`, or a Series
            indexed by grade, or a list of the limits of grades 0, 1, 2 and so on. The last must
            be 100.

    Returns:
        Floats in the shape of `percent`, NaN where it is NaN.

    Raises:
        DataError: If a percentage is out of range, or `scale` does not increase to 100.

    Examples:
        >>> leafspot.grade([0, 5, 30], {0: 0, 1: 5, 3: 25, 5: 100}).tolist()
        [0.0, 1.0, 5.0]
    """
    grades, limits = _parse_scale(scale)
    indices = np.searchsorted(limits, _parse_values(percent, "percent").clip(max=100))
    return np.array([*grades, np.nan], float)[indices]  # NaN sorts past the last limit


def summarise(
    table: pd.DataFrame,
    by: str | Sequence[str] = (),
    *,
    scale: Scale | None = None,
    diseased_above: float = 0,
    value: str = "percent",
) -> pd.DataFrame:
    """Compute the incidence and mean severity of each group of leaves, both in percent.

    Args:
        table: A row for each leaf.
        by: The columns that define a group, such as `["plot", "date"]`; by default all rows are one
            group. Dates are grouped by calendar day.
        scale: As for `grade`. Adds the count of each grade, and McKinney's `disease_index`: the
            mean grade as a percentage of the highest.
        diseased_above: The severity that a leaf must exceed to count towards incidence.
        value: The column of severities, such as `"percent rust"` for one disease.

    Returns:
        A row for each group, with `by`, the counts of measured `leaves` and of `unmeasured` rows,
        `incidence` and `mean_severity`.

    Raises:
        DataError: If a column is missing, a value is out of range, or a label is ambiguous.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"plot": ["A", "A", "B"], "percent": [0, 10, 30]})
        >>> leafspot.summarise(table, by="plot")
          plot  leaves  unmeasured  incidence  mean_severity
        0    A       2           0       50.0            5.0
        1    B       1           0      100.0           30.0
    """
    percent, keys = _read_table(table, value, by)
    threshold = _parse_values(diseased_above, "diseased_above", _get_maximum(value))
    is_measured = percent.notna()
    columns: dict[str, Any] = {
        "leaves": is_measured,
        "unmeasured": ~is_measured,
        "incidence": (100 * (percent > threshold)).where(is_measured),
        "mean_severity": percent,
    }
    if scale is not None:
        leaf_grades, grades = pd.Series(grade(percent, scale)), _parse_scale(scale)[0]
        columns["disease_index"] = 100 * leaf_grades / grades[-1]
        columns |= {f"grade {number}": leaf_grades == number for number in grades}
    # The flags are counted, and the percentages averaged.
    reductions = {name: "sum" if columns[name].dtype == bool else "mean" for name in columns}
    return _group_rows(columns, keys).agg(reductions).reset_index(drop=not keys)


def audpc(
    table: pd.DataFrame,
    by: str | Sequence[str] = (),
    *,
    time: str = "date",
    value: str = "percent",
) -> pd.DataFrame:
    """Compute the area under each group's disease progress curve, by trapezoids, in percent × days.

    Args:
        table: A row for each leaf. Those of one group and day are averaged.
        by: The columns that define a group, such as `"plot"`.
        time: The column of dates, or of days as numbers.
        value: The column to integrate, such as `"disease_index"` of a summary.

    Returns:
        A row for each group, with `audpc`, the `days` and `assessments` that it spans, and
        `standardised`, the area per day. Areas are comparable only over the same assessments, so
        `audpc` is NaN, with a `DataWarning`, for a group that was not measured on every day in the
        table. `standardised` is NaN only if a missed day lies within the group's own span.

    Raises:
        DataError: If a column is missing, a value is out of range, or a label or date is blank or
            ambiguous.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"date": ["2027-03-01", "2027-03-11"], "percent": [2, 10]})
        >>> leafspot.audpc(table)
           audpc  days  assessments  standardised
        0   60.0  10.0            2           6.0
    """
    values, keys = _read_table(table, value, by)
    days = count_days(check_no_blanks(get_column(table, time)).reset_index(drop=True))
    all_days = days.drop_duplicates()

    def integrate_curve(group: pd.DataFrame) -> pd.Series:
        curve = group.groupby("day")["value"].mean().dropna()
        first, last = curve.index.min(), curve.index.max()
        has_no_gap = 1 < len(curve) == all_days.between(first, last).sum()
        area = np.trapezoid(curve, curve.index) if has_no_gap else np.nan
        duration = last - first if len(curve) > 1 else np.nan
        return pd.Series(
            {
                "audpc": area if len(curve) == len(all_days) else np.nan,
                "days": duration,
                "assessments": len(curve),
                "standardised": area / duration,
            }
        )

    areas = _group_rows({"day": days, "value": values}, keys).apply(integrate_curve)
    if incomplete := areas.index[areas["audpc"].isna()].tolist():
        warnings.warn(
            f"audpc is NaN for {incomplete[:10] if keys else 'the table'}"
            f"{' and others' * (len(incomplete) > 10)}: it needs {value!r} on at least 2 days, and "
            f"on all {len(all_days)} in {time!r}. Add the missing assessments, or drop those days "
            "for all groups. Call audpc separately for trials that have different schedules.",
            DataWarning,
            stacklevel=2,
        )
    return areas.astype({"assessments": int}).reset_index(drop=not keys)


def _read_table(
    table: pd.DataFrame, value: str, by: str | Sequence[str]
) -> tuple[pd.Series, list[pd.Series]]:
    """Return the validated column `value` and normalised columns `by`, indexed by row number."""
    check_type(isinstance(table, pd.DataFrame), table, "table as a DataFrame, as from to_table")
    if table.empty:
        raise DataError("The table has no rows.")
    table, names = table.reset_index(drop=True), [by] if isinstance(by, str) else list(by)
    for name in names:
        if (user_name := f"{name}{USER_COLUMN_SUFFIX}") in table.columns:
            raise DataError(f"by={name!r} is ambiguous, as {user_name!r} exists too. Rename one.")
    values = _parse_values(get_column(table, value), f"The column {value!r}", _get_maximum(value))
    return pd.Series(values), [normalise_labels(get_column(table, name)) for name in names]


def _get_maximum(column_name: str) -> float:
    return np.finfo(float).max if str(column_name).startswith(_COUNT_AND_AREA_COLUMNS) else 100


def _parse_values(values: Any, name: str, maximum: float = 100) -> np.ndarray:
    """Return floats from 0 to `maximum`, or NaN."""
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must hold only numbers and NaN ({error}).") from error
    if (invalid := numbers[(numbers < 0) | (numbers > maximum + 1e-6)]).size:
        expected = "between 0 and 100" if maximum == 100 else "finite and not negative"
        raise DataError(f"{name} must be {expected}, not {invalid[0]:g}. Use NaN for no value.")
    return numbers


def _parse_scale(scale: Scale) -> tuple[list[Any], list[float]]:
    """Return the grades and their upper limits."""
    if isinstance(scale, str) or not isinstance(scale, Iterable):
        raise DataError(
            f"scale must give each grade's upper limit, as in {{0: 0, 1: 5, 3: 25, 5: 100}}, not "
            f"{scale!r}."
        )
    pairs = list(scale.items() if isinstance(scale, Mapping | pd.Series) else enumerate(scale))
    numbers = _parse_values(pairs, "scale's grades and limits")
    if len(pairs) < 2 or numbers[-1, 1] != 100 or not (np.diff(numbers, axis=0) > 0).all():
        raise DataError(f"scale's grades and limits must increase to a limit of 100, not {pairs}.")
    return [int(g) if g.is_integer() else g for g in numbers[:, 0]], numbers[:, 1].tolist()


def _group_rows(columns: dict[str, pd.Series], keys: list[pd.Series]) -> Any:
    table = pd.DataFrame(columns)
    return table.groupby(keys or np.zeros(len(table)), observed=True)
