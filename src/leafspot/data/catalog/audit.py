"""A dataset's class counts, box sizes, repairs, leaks and conflicts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from leafspot._utils.display import Displayable, Table
from leafspot.data.catalog.index import Catalog, Entry, UnlabelledEntry
from leafspot.ops.boxes import compute_box_areas
from leafspot.structures import SPLITS

_MAX_FILE_COUNT = 5  # in a cell of the display
_MAX_ROW_COUNT = 20


@dataclass(frozen=True, repr=False)
class Audit(Displayable):
    """The result of `data.audit()`. The display shortens long lists; the attributes are complete.

    Attributes:
        root: The dataset's directory.
        photos: The number of labelled photos in each split.
        counts: For each class, the number of boxes (or photos) in each split.
        box_sides: For each class, the 10th, 50th and 90th percentile of √area, in pixels.
        repairs: For each kind of repair, the file of every instance.
        left_out: For each reason for exclusion, the excluded files.
        skipped: The errors that `skip_bad` ignored.
        copies: Each set of files, labelled or not, that are duplicates of one photo.
        leaks: Each set of duplicates, or group, that is in more than one split.
        conflicts: Each set of duplicates whose classes differ.
        unlabelled_photos: Under `"trainable"` those that training may use, and under `"withheld"`
            the duplicates of validation and test photos.

    Examples:
        >>> audit = data.audit()
        >>> list(audit.photos), audit.leaks
        (['train', 'val', 'test'], [])
    """

    root: Path
    photos: dict[str, int]
    counts: dict[str, dict[str, int]]
    box_sides: dict[str, list[float]]
    repairs: dict[str, list[Path]]
    left_out: dict[str, list[Path]]
    skipped: list[str]
    copies: list[list[Path]]
    leaks: list[list[Path]]
    conflicts: list[list[Path]]
    unlabelled_photos: dict[str, list[Path]]

    def iter_tables(self) -> Iterator[Table]:
        rows = [[name, *counts.values()] for name, counts in self.counts.items()]
        yield Table("Classes", ["class", *SPLITS], [["(photos)", *self.photos.values()], *rows])
        rows = [[name, *map(round, quantiles)] for name, quantiles in self.box_sides.items()]
        yield Table("Box sides in pixels", ["class", "10%", "median", "90%"], rows)
        for title, paths_by_kind in (
            ("Unlabelled photos", self.unlabelled_photos),
            ("Repairs", self.repairs),
            ("Left out", self.left_out),
        ):
            rows = [[kind, len(p), self._format_paths(p)] for kind, p in paths_by_kind.items() if p]
            yield Table(title, ["kind", "count", "files"], rows)
        yield Table("Unusable files, skipped", ["error"], [[error] for error in self.skipped])
        leaked_paths = {path for paths in self.leaks for path in paths}
        for title, sets in (
            ("Duplicates or groups across splits, not scored in the later split", self.leaks),
            ("Duplicates with conflicting labels", self.conflicts),
            ("Duplicates within one split", [p for p in self.copies if p[0] not in leaked_paths]),
        ):
            rows = [[self._format_paths(paths)] for paths in sets[:_MAX_ROW_COUNT]]
            rows += [[f"and {len(sets) - _MAX_ROW_COUNT} more"]] * (len(sets) > _MAX_ROW_COUNT)
            yield Table(f"{title}: {len(sets)}", ["files"], rows)

    def _format_paths(self, paths: Sequence[Path]) -> str:
        paths = list(dict.fromkeys(paths))
        names = ", ".join(
            str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)
            for path in paths[:_MAX_FILE_COUNT]
        )
        return names + f" and {len(paths) - _MAX_FILE_COUNT} more" * (len(paths) > _MAX_FILE_COUNT)


def audit_catalog(catalog: Catalog) -> Audit:
    entries, unlabelled = catalog.entries, catalog.unlabelled_entries
    counts = Counter((name, entry.split) for entry in entries for name in entry.sample.names)
    classes: dict[Path, frozenset[str]] = defaultdict(frozenset)  # a photo may have many crops
    for entry in entries:
        classes[entry.path] |= set(entry.sample.names)
    all_entries: list[Entry | UnlabelledEntry] = [*entries, *unlabelled]
    trainable = [entry.path for entry in catalog.get_trainable_unlabelled_entries()]
    return Audit(
        root=catalog.root,
        photos={split: len({e.path for e in catalog.get_entries(split)}) for split in SPLITS},
        counts={name: {s: counts[name, s] for s in SPLITS} for name in catalog.class_names},
        box_sides=_compute_box_quantiles(catalog),
        repairs=dict(catalog.log.repairs),
        left_out=dict(catalog.log.exclusions),
        skipped=catalog.log.errors,
        copies=_find_mixed_sets((e.duplicate_id, e.path, e.path) for e in all_entries),
        leaks=_find_mixed_sets((e.group, e.split, e.path) for e in entries),
        conflicts=_find_mixed_sets((e.duplicate_id, classes[e.path], e.path) for e in entries),
        unlabelled_photos={
            "trainable": trainable,
            "withheld": sorted({entry.path for entry in unlabelled}.difference(trainable)),
        },
    )


def _find_mixed_sets(rows: Iterable[tuple[Hashable, Hashable, Path]]) -> list[list[Path]]:
    """Group `(key, value, path)` rows by key. Return the paths of each key with several values."""
    values, paths = defaultdict(set), defaultdict(list)
    for key, value, path in rows:
        values[key].add(value)
        paths[key].append(path)
    return [list(dict.fromkeys(paths[key])) for key in paths if len(values[key]) > 1]


def _compute_box_quantiles(catalog: Catalog) -> dict[str, list[float]]:
    if not (samples := [entry.sample for entry in catalog.entries if len(entry.sample.boxes)]):
        return {}
    sizes = compute_box_areas(torch.cat([sample.boxes for sample in samples])).sqrt()
    labels = torch.cat([sample.labels for sample in samples])
    return {
        catalog.class_names[label]: np.quantile(sizes[labels == label], [0.1, 0.5, 0.9]).tolist()
        for label in labels.unique().tolist()
    }
