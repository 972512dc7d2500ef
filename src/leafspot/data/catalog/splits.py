"""Stratified, seeded splits that keep each group in one split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from leafspot._utils.text import normalise_name
from leafspot.data.catalog.index import Catalog, Entry
from leafspot.errors import DataError
from leafspot.structures import SPLITS


def fill_splits(catalog: Catalog, fractions: Sequence[float], seed: int) -> Catalog:
    """Return `catalog` with its existing splits, and the missing ones drawn from train."""
    splits = {entry.split for entry in catalog.entries}
    if {"train", "val"} <= splits:
        return catalog
    train, val, test = fractions
    # A dataset with a validation split and no test split is taken as intended.
    fractions = (train, val * ("val" not in splits), test * (not splits & {"val", "test"}))
    fractions = fractions if any(fractions) else (1, 0, 0)
    pool = [entry for entry in catalog.entries if entry.split in (None, "train")]
    indices = iter(assign_splits(pool, fractions, seed, require_train_classes=True))
    entries = [
        replace(entry, split=SPLITS[next(indices)]) if entry.split in (None, "train") else entry
        for entry in catalog.entries
    ]
    return replace(catalog, entries=entries)


def make_folds(catalog: Catalog, count: int, val_fraction: float, seed: int) -> Iterator[Catalog]:
    """Yield `count` catalogs whose test splits partition the entries."""
    group_count = len({entry.group for entry in catalog.entries})
    if not 2 <= count <= group_count:
        raise DataError(f"{count} folds cannot be made of {group_count} independent groups.")
    indices = assign_splits(catalog.entries, [1] * count, seed)
    fractions = (1 - val_fraction, val_fraction, 0)
    for fold in range(count):
        pairs = zip(catalog.entries, indices, strict=True)
        entries = [replace(e, split="test" if index == fold else None) for e, index in pairs]
        yield fill_splits(replace(catalog, entries=entries), fractions, seed + fold + 1)


def assign_splits(
    entries: Sequence[Entry],
    fractions: Sequence[float],
    seed: int,
    require_train_classes: bool = False,
) -> list[int]:
    """Return the split index of each entry, stratified by class and grouped by `entry.group`.

    Each stratum is sorted by a hash of its content and cut at the cumulative `fractions`, so adding
    photos moves only the groups next to a boundary. If `require_train_classes` is true, split 0
    receives at least one group of every class.
    """
    members: dict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        members[entry.group].append(entry)
    boundaries = np.cumsum(fractions)[:-1] / sum(fractions)
    remainders = np.zeros_like(boundaries)  # carried over, so that small classes fill every split
    split_by_group: dict[int, int] = {}
    pinned_groups = set()
    for stratum in _stratify_groups(members, seed):
        sizes = np.array([len(members[group]) for group in stratum])
        target_counts = np.maximum.accumulate(boundaries * sizes.sum() + remainders)
        indices = np.searchsorted(target_counts, sizes.cumsum() - sizes / 2)
        if require_train_classes and fractions[0]:
            indices[0] = 0
            pinned_groups.add(stratum[0])
        counts = np.array([sizes[indices <= index].sum() for index in range(len(boundaries))])
        remainders = (target_counts - counts).clip(-0.49, 0.49)
        split_by_group.update(zip(stratum, indices.tolist(), strict=True))

    for index in np.flatnonzero(fractions).tolist():  # few or large groups can leave a split empty
        group_counts = Counter(split_by_group.values())
        source_sizes = {
            group: group_counts[split]
            for group, split in reversed(split_by_group.items())
            if group_counts[split] > 1 and group not in pinned_groups
        }
        if source_sizes and index not in group_counts:
            split_by_group[max(source_sizes, key=source_sizes.__getitem__)] = index
    return [split_by_group[entry.group] for entry in entries]


def _stratify_groups(members: dict[int, list[Entry]], seed: int) -> list[list[int]]:
    """Return the groups in one list for each rarest class that they contain, rare classes first."""
    classes = {
        group: {normalise_name(name) for e in entries for name in set(e.sample.names)} or {""}
        for group, entries in members.items()
    }
    frequency = Counter(label for labels in classes.values() for label in labels)

    def hash_group(group: int) -> bytes:
        """Hash the photos' content, so neither file names nor their order affect the split."""
        digest = min(entry.digest for entry in members[group])
        return hashlib.sha256(b"%d " % seed + digest).digest()

    strata = defaultdict(list)
    for group in sorted(members, key=hash_group):
        strata[min((frequency[label], label) for label in classes[group])].append(group)
    return [strata[rarest] for rarest in sorted(strata)]
