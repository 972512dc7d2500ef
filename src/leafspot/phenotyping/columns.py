"""Parsing of the headers, group labels and assessment times in a user's table."""

import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime

import pandas as pd

from leafspot._utils.text import normalise_name
from leafspot.errors import DataError

USER_COLUMN_SUFFIX = " (yours)"  # after a header that the results have too
_ZERO_WIDTH = re.compile("[\0\u200b\u2060\ufeff]")
_TIME_OF_DAY = re.compile(r"[T\s]+\d\d?:\d\d.*|T\d+.*")
_SEPARATORS = re.compile(r"[\W_年月日]+")
_YEAR = re.compile(r"(19|20)\d\d")
_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_AMBIGUOUS_FORMATS = ("%d %m %Y", "%m %d %Y")
_MAX_DAY_COUNT = 1000
_SPREADSHEET_SERIALS = (36_526, 55_153)  # the years 2000 to 2050, in days since 1899-12-30


def normalise_header(header: object) -> str:
    """Return the key by which headers are compared."""
    return normalise_name(_strip_text(header))


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name`, or else the one whose header differs only in case and spaces."""
    headers = list(table.columns)
    matches = [header for header in headers if header == name] or [
        header for header in headers if normalise_header(header) == normalise_header(name)
    ]
    if len(matches) != 1:
        raise DataError(f"The table needs one column {name!r}, but its columns are {headers}.")
    return table[matches[0]].rename(name)


def check_no_blanks(column: pd.Series) -> pd.Series:
    """Return `column`, or raise if a row would belong to no group."""
    if column.isna().any() or not all(map(_strip_text, column.unique())):
        raise DataError(
            f"The column {column.name!r} has blanks. Fill them in. If a label is NA or None, read "
            "the table with keep_default_na=False."
        )
    return column


def normalise_labels(column: pd.Series) -> pd.Series:
    """Merge labels of one group: `"A"` and `"A "`, or all the times of one calendar day."""
    values = list(check_no_blanks(column).unique())
    has_text = any(isinstance(value, str) for value in values)
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    # Some identifiers, such as the cross 2019-12-05 beside 2019-12-45, only look like dates.
    if (all if is_categorical else any)(map(_is_date, values)):
        days = _parse_dates(column)
        if pd.api.types.is_datetime64_any_dtype(column):
            return pd.to_datetime(days)
        return days.astype(str) if has_text else days
    if not has_text:
        return column
    labels = {value: _strip_text(value) for value in values}
    # `a` may be a typing error for `A`, but the genotypes `Rr` and `rr` are two groups.
    spellings: dict[str, str] = {}
    for label in () if is_categorical else labels.values():
        if (other := spellings.setdefault(normalise_name(label), label)) != label:
            raise DataError(
                f"The column {column.name!r} has both {other!r} and {label!r}. Spell them alike "
                'or, if they are different groups, convert the column with astype("category").'
            )
    return column.map(labels.get)


def _strip_text(value: object) -> str:
    return " ".join(_ZERO_WIDTH.sub("", unicodedata.normalize("NFC", str(value))).split())


def _is_date(value: object) -> bool:
    """Return whether `value` is a date. Bare digits are not, as they may identify a plot."""
    is_digits = str(value).strip().isdecimal()
    return not is_digits and any(_parse_date(value, f) for f in _AMBIGUOUS_FORMATS)


def _parse_dates(column: pd.Series) -> pd.Series:
    """Return the `date` of each value as written, whatever its time of day and UTC offset.

    Day-first and month-first dates are accepted if the whole column parses in only one way.
    """
    values = column.astype(object)
    candidates = [{v: _parse_date(v, f) for v in values.unique()} for f in _AMBIGUOUS_FORMATS]
    valid = [candidate for candidate in candidates if all(candidate.values())]
    if not valid:
        candidate = max(candidates, key=lambda candidate: sum(map(bool, candidate.values())))
        invalid = next(value for value, day in candidate.items() if day is None)
        raise _make_date_error(
            column, invalid, "which is not a date with a day, month and 4-digit year"
        )
    if ambiguous := [value for value, day in valid[0].items() if day != valid[-1][value]]:
        raise _make_date_error(column, ambiguous[0], "which could be in either month")
    return values.map(valid[0].get)


def count_days(column: pd.Series) -> pd.Series:
    """Return dates, durations or day counts as days from an arbitrary origin."""
    values = column.astype(object).infer_objects()
    if pd.api.types.is_timedelta64_dtype(values):
        return pd.to_timedelta(values) / pd.Timedelta(days=1)
    numbers = pd.to_numeric(values.astype(str), errors="coerce").astype(float)
    if numbers.isna().any() or numbers.between(1e7, 1e8).all():  # the latter like 20270325
        return _parse_dates(column).map(date.toordinal).astype(float)
    # pandas reads the dates 25.03, 0325 and 010627 as the numbers 25.03, 325 and 10627.
    is_dotted_date = numbers.between(1, 32) & (numbers % 1 > 0)
    is_packed_date = (numbers > 100) & (numbers % 100).between(1, 31)
    if not (is_dotted_date.all() or (is_packed_date.all() and (numbers // 100).nunique() > 1)):
        if numbers.between(*_SPREADSHEET_SERIALS).all():
            return numbers // 1
        if numbers.abs().max() <= _MAX_DAY_COUNT:
            return numbers
    raise _make_date_error(
        column,
        values.iloc[numbers.abs().argmax()],
        "which looks more like a date or a code than a count of days",
        ' If these are days, convert them with pandas.to_timedelta(..., unit="D").',
    )


def _parse_date(value: object, ambiguous_format: str) -> date | None:
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    text = _TIME_OF_DAY.sub("", str(value).strip())
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)(\.0)?$", r"\1 \2 \3", text)
    fields = _SEPARATORS.sub(" ", text).split()
    if len(fields) != 3 or not any(map(_YEAR.fullmatch, fields)):
        return None
    for date_format in (*_FORMATS, ambiguous_format):
        with suppress(ValueError):
            return datetime.strptime(" ".join(fields), date_format).date()
    return None


def _make_date_error(column: pd.Series, value: object, cause: str, advice: str = "") -> DataError:
    return DataError(
        f"The column {column.name!r} has {str(value)!r}, {cause}. Write dates like 2027-03-04, or "
        f"read them as text and convert them with pandas.to_datetime(..., format=...).{advice}"
    )
