"""The repairs, exclusions and errors that arise while a dataset is read."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from leafspot._utils.text import escape_control_characters
from leafspot.errors import DataError, DataWarning

_NOT_UTF8_MESSAGE = (
    'is not UTF-8. Save it as UTF-8 or, if all label files have one encoding, pass encoding="gbk" '
    "or whichever they use."
)
_MALFORMED_FILE_ERRORS = (
    OSError,
    SyntaxError,  # Pillow's, for an embedded mask
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
)


class ValidationLog:
    """Collects what reading a dataset finds, so that one error or audit names every file.

    Examples:
        >>> log = leafspot.FileIndex(root).log
        >>> with log.catch_errors("labels.csv"):
        ...     raise leafspot.DataError("has no header. Add one.")
        >>> log.errors
        ['labels.csv: has no header. Add one.']
    """

    def __init__(self) -> None:
        self.repairs: dict[str, list[Path]] = defaultdict(list)
        self.exclusions: dict[str, list[Path]] = defaultdict(list)
        self.errors: list[str] = []
        self.unusable_paths: set[Path] = set()

    def record_repair(self, description: str, path: Path) -> None:
        """Count a repair, for `audit()`.

        Args:
            description: The kind of repair, under which `Audit.repairs` lists it.
            path: The repaired file.
        """
        self.repairs[description].append(path)

    def record_exclusion(self, description: str, path: Path) -> None:
        """Count an item that is left out. The warning reads "Left out 3 {description}"."""
        self.exclusions[description].append(path)

    def record_error(self, path: Path, message: str) -> None:
        """Mark `path` as unusable. `message` states the cause and the remedy."""
        self.unusable_paths.add(path)
        self.errors.append(escape_control_characters(f"{path}: {message}"))

    def record_unreadable_photo(self, error: DataError) -> None:
        """Record a decoding error, which names its photo."""
        self.errors.append(escape_control_characters(f"{error} Replace or remove it."))

    @contextmanager
    def catch_errors(self, path: Path) -> Iterator[None]:
        """Record an exception that the content of `path` causes, and continue after the block."""
        try:
            yield
        except DataError as error:
            self.record_error(path, str(error))
        except UnicodeError:
            self.record_error(path, _NOT_UTF8_MESSAGE)
        except _MALFORMED_FILE_ERRORS as error:
            cause = f"the entry {error} is missing" if isinstance(error, KeyError) else error
            self.record_error(path, f"cannot be read ({cause}). Save it again from its tool.")

    def raise_or_warn(self, skip_bad: bool) -> None:
        """Raise one `DataError` for all errors, unless `skip_bad`, and warn of what is left out."""
        if self.errors and not skip_bad:
            raise DataError(self.errors)
        summaries = [
            f"{len(paths)} {description} (first: {escape_control_characters(paths[0])})"
            for description, paths in self.exclusions.items()
        ]
        if self.errors:
            summaries.append(f"{len(self.errors)} unusable files (first: {self.errors[0]})")
        if summaries:
            message = f"Left out {'; '.join(summaries)}. audit() lists them."
            warnings.warn(
                message, DataWarning, skip_file_prefixes=(str(Path(__file__).parents[2]),)
            )
