"""Errors, warnings, and checks on arguments."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any


class LeafspotError(ValueError):
    """Invalid input, and the base of the library's errors. The message has the cause and remedy.

    Examples:
        >>> leafspot.CompactClassifier(["rust", "Rust"])
        Traceback (most recent call last):
        leafspot.errors.LeafspotError: class_names repeats ['rust'].
    """


class DataError(LeafspotError):
    """Photos, labels or tables that cannot be used.

    Args:
        problems: A message for each affected file, kept as a list in the attribute `problems`.

    Examples:
        >>> try:
        ...     leafspot.grade(150, [0, 10, 100])
        ... except leafspot.DataError as error:
        ...     error.problems
        ['percent must be between 0 and 100, not 150. Use NaN for no value.']
    """

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        header = [] if len(self.problems) == 1 else [f"{len(self.problems)} problems:"]
        return "\n  ".join(header + self.problems)


class PredictionError(DataError):
    """Photos that `predict` could not read.

    Args:
        problems: A message for each unreadable photo.
        results: The results of all other photos, kept as a list in the attribute `results`.

    Examples:
        >>> try:
        ...     classifier.predict([*photos, "missing.jpg"])
        ... except leafspot.PredictionError as error:
        ...     len(error.problems), len(error.results)
        (1, 2)
    """

    def __init__(self, problems: Iterable[str], results: Iterable[Any] = ()) -> None:
        super().__init__(problems)
        self.results = list(results)


class CheckpointError(LeafspotError):
    """A saved model that is corrupt, or that cannot be rebuilt from the arguments passed.

    Examples:
        >>> open("empty.ckpt", "w").close()
        >>> try:
        ...     leafspot.load_model("empty.ckpt")
        ... except leafspot.CheckpointError as error:
        ...     "empty.ckpt" in str(error)
        True
    """


class DataWarning(UserWarning):
    """Photos or rows were excluded, or a value is NaN. `audit()` lists a dataset's exclusions.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=leafspot.DataWarning):
        ...     len(classifier.predict([*photos, "missing.jpg"], on_error="skip"))
        2
    """


def require(extra: str, *modules: str) -> None:
    """Raise an `ImportError` with the pip command for `extra` if any of `modules` is missing."""
    if missing := [name for name in modules if find_spec(name) is None]:
        command = f'pip install "leafspot[{extra}]", or ".[{extra}]" in a clone'
        raise ImportError(f"This needs {', '.join(missing)}: {command}")


def check_type(is_valid: bool, value: object, expected: str) -> None:
    """Raise a `TypeError` for `value` unless `is_valid`, before it causes an obscure error."""
    if not is_valid:
        raise TypeError(f"Expected {expected}, not a {type(value).__name__}.")


class UnitInterval:
    """A descriptor for an attribute that must lie in [0, 1]. Reads go to the instance's value."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: object, value: float) -> None:
        vars(instance)[self.name] = check_unit_interval(self.name, value)


def check_unit_interval(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise LeafspotError(f"{name} must lie in [0, 1], not {value}.")
    return float(value)
