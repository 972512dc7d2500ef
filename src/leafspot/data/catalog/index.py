"""The catalog: a dataset's samples, their groups and splits, and its unlabelled photos."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from leafspot.data.catalog.metadata import ImageMetadata
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.structures import SPLITS, Sample


@dataclass(frozen=True)
class Entry:
    """A labelled sample in a DataModule's catalog.

    Attributes:
        sample: The photo and its labels.
        split: `"train"`, `"val"` or `"test"`; None until a split is assigned.
        metadata: The photo's size, digest and features.
        duplicate_id: Equal for the duplicates of one photo.
        group: Equal for the entries that must be in one split.

    Examples:
        >>> data.held_out("val")[0].split
        'val'
    """

    sample: Sample
    split: str | None
    metadata: ImageMetadata = field(repr=False)
    duplicate_id: int
    group: int

    @property
    def path(self) -> Path:
        return self.sample.path

    @property
    def digest(self) -> bytes:
        return self.metadata.digest


@dataclass(frozen=True)
class UnlabelledEntry:
    """A photo without labels. It has no `Sample`, because one without boxes is a healthy photo."""

    path: Path
    metadata: ImageMetadata = field(repr=False)
    duplicate_id: int  # shared with its duplicates, labelled or not
    labelled_groups: frozenset[int]  # the `Entry.group` of each labelled duplicate


@dataclass(frozen=True)
class Catalog:
    """A dataset after reading and validation."""

    root: Path
    class_names: list[str]
    entries: list[Entry]
    log: ValidationLog
    unlabelled_entries: Sequence[UnlabelledEntry] = ()

    def get_entries(self, split: str | None) -> list[Entry]:
        """Return the labelled entries of `split`, or all of them for None."""
        if split not in (None, *SPLITS):
            raise ValueError(f"split must be one of {SPLITS} or None, not {split!r}.")
        return [entry for entry in self.entries if split in (None, entry.split)]

    def get_trainable_unlabelled_entries(self) -> list[UnlabelledEntry]:
        """Return the unlabelled entries whose labelled duplicates, if any, are all in train.

        A group that a derived catalog lacks, such as a photo without crops, may be held out.
        """
        groups = {entry.group for entry in self.get_entries("train")}
        groups -= {entry.group for entry in self.entries if entry.split != "train"}
        return [entry for entry in self.unlabelled_entries if entry.labelled_groups <= groups]

    def find_leaks(self, split: str) -> list[bool]:
        """Return, for each entry of `split`, whether its group is also in an earlier split."""
        earlier_groups = {e.group for e in self.entries if e.split in SPLITS[: SPLITS.index(split)]}
        return [entry.group in earlier_groups for entry in self.get_entries(split)]
