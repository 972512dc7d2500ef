"""What would distort a split's metrics: leaked photos, absent classes and conflicting labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from leafspot._utils.text import escape_control_characters
from leafspot.data.catalog.index import Catalog, Entry
from leafspot.data.catalog.metadata import stack_features
from leafspot.data.duplicates import search, spectra
from leafspot.images.fingerprints import Fingerprints


def find_fitted_entries(
    entries: Sequence[Entry], catalog: Catalog, fingerprints: Fingerprints
) -> np.ndarray:
    """Return whether each entry's group in `catalog` has a duplicate among `fingerprints`."""
    if not len(fingerprints):
        return np.zeros(len(entries), dtype=bool)
    groups, records = {entry.group for entry in entries}, fingerprints.records
    photos = {entry.path: entry for entry in catalog.entries}.values()
    members = [entry for entry in photos if entry.group in groups]
    # A fitted photo that is in the catalog has its duplicates in its group, and needs no search.
    checksums = stack_features(entry.metadata for entry in photos)["checksum"]
    is_present = np.isin(checksums, records["checksum"])
    absent_records = records[~np.isin(records["checksum"], checksums)]
    is_matched = search.match_fingerprints([entry.metadata for entry in members], absent_records)
    is_matched |= spectra.match_spectra([entry.path for entry in members], fingerprints.spectra)
    fitted = [*compress(photos, is_present), *compress(members, is_matched)]
    return np.isin([entry.group for entry in entries], [entry.group for entry in fitted])


def describe_leaks(catalog: Catalog) -> str | None:
    """Return one line that counts the samples whose group is also in an earlier split."""
    leaks = {split: catalog.find_leaks(split) for split in ("val", "test")}
    counts = [f"{sum(rows)} of {len(rows)} {split}" for split, rows in leaks.items() if any(rows)]
    if not counts:
        return None
    return (
        f"{' and '.join(counts)} photos have a duplicate or group member in an earlier split, and "
        "are not scored. audit() lists them."
    )


def describe_label_problems(catalog: Catalog) -> Iterator[str]:
    """Yield a message for classes absent from train or test, and one for conflicting labels."""
    for split, effect in (("train", "learnt"), ("test", "scored")):
        pairs = zip(catalog.get_entries(split), catalog.find_leaks(split), strict=True)
        samples = [entry.sample for entry, is_leaked in pairs if not is_leaked]
        names = {name for sample in samples for name in sample.names}
        if samples and (absent_names := [n for n in catalog.class_names if n not in names]):
            yield (
                f"The {split} split has no usable photo of the classes {absent_names}, so they "
                f"cannot be {effect}. Add photos of them, or merge or drop them with rename=."
            )
    labels: dict[int | bytes, dict[frozenset[str], Path]] = defaultdict(dict)
    has_boxes = any(len(entry.sample.boxes) for entry in catalog.entries)
    for entry in catalog.entries:
        # Crops of a photo may show different lesions, so only equal files must have equal boxes.
        key = entry.digest if has_boxes else entry.duplicate_id
        labels[key].setdefault(frozenset(entry.sample.names), entry.path)
    if conflicts := [paths for paths in labels.values() if len(paths) > 1]:
        example = " and ".join(map(escape_control_characters, conflicts[0].values()))
        yield (
            f"{len(conflicts)} photos have duplicates under different classes (first: {example}). "
            "Correct their labels; audit() lists them."
        )
