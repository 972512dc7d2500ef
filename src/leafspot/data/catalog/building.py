"""Build a catalog: validate the label records against their photos, and group the duplicates."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from leafspot._utils.text import normalise_name
from leafspot.data.catalog.index import Catalog, Entry, UnlabelledEntry
from leafspot.data.catalog.metadata import read_image_metadata
from leafspot.data.catalog.validation import LabelFrame, normalise_annotations, resolve_class_names
from leafspot.data.duplicates.search import find_duplicates, label_components, link_equal_keys
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.images.names import match_photo_names
from leafspot.structures import SPLITS, LabelRecord, Sample

type Groups = Callable[[Path], Hashable] | Mapping[str, Hashable]

_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{8,}")


def build_catalog(
    root: Path,
    records: Sequence[LabelRecord],
    log: ValidationLog,
    *,
    class_names: Sequence[str] | None,
    groups: Groups | None,
    label_frame: LabelFrame,
) -> Catalog:
    """Return the catalog of the valid records. Each invalid one is an error in `log`."""
    records = _drop_records_without_split(_deduplicate_records(records, log), log)
    metadata = read_image_metadata(root, [record.photo_path for record in records], log)
    valid_records = []
    for record in records:
        if image := metadata.get(record.photo_path):
            with log.catch_errors(record.label_path):
                record.annotations = normalise_annotations(record, image, label_frame, log)
                valid_records.append(record)
    names, labels = resolve_class_names(valid_records, class_names, log)
    records = [r for r in valid_records if all(a.name in labels for a in r.annotations)]

    paths = [record.photo_path for record in records]
    images = [metadata[path] for path in paths]
    links = find_duplicates(images) + link_equal_keys(map(_get_roboflow_key, records))
    group_links = [] if groups is None else link_equal_keys(get_group_keys(paths, groups, "groups"))
    ids = (label_components(len(paths), pairs).tolist() for pairs in (links, links + group_links))
    entries = [
        Entry(_make_sample(record, image.size, names, labels), record.split, image, *entry_ids)
        for record, image, *entry_ids in zip(records, images, *ids, strict=True)
    ]
    return Catalog(root, names, entries, log)


def add_unlabelled_photos(catalog: Catalog, directory: Path, paths: Sequence[Path]) -> Catalog:
    """Return `catalog` with an unlabelled entry for each readable photo in `paths`.

    The labelled groups stay as they are, so the splits are the same with and without these photos.
    """
    labelled, metadata = catalog.entries, read_image_metadata(directory, paths, catalog.log)
    images = [*(entry.metadata for entry in labelled), *metadata.values()]
    links = find_duplicates(images) + link_equal_keys(entry.duplicate_id for entry in labelled)
    ids, groups_by_id = label_components(len(images), links).tolist(), defaultdict(set)
    for entry, duplicate_id in zip(labelled, ids, strict=False):
        groups_by_id[duplicate_id].add(entry.group)
    entries = [
        UnlabelledEntry(path, metadata[path], duplicate_id, frozenset(groups_by_id[duplicate_id]))
        for path, duplicate_id in zip(metadata, ids[len(labelled) :], strict=True)
    ]
    return replace(catalog, unlabelled_entries=entries)


def get_group_keys(paths: Sequence[Path], groups: Groups, argument: str) -> list[Hashable]:
    """Return each photo's key in `groups`. `argument` is the parameter that errors name."""
    if callable(groups):
        return [groups(path) for path in paths]
    keys = list(groups.values())
    # A group that is too large is safe; a photo in the wrong row of a report is not.
    indices = match_photo_names(
        map(str, paths), groups, f"{argument}=", allow_shared_rows=argument == "groups"
    )
    return [keys[index] for index in indices]


def _deduplicate_records(records: Sequence[LabelRecord], log: ValidationLog) -> list[LabelRecord]:
    """Return one record a photo. Some exports repeat every label in an `all.json`."""
    by_photo: dict[Path, LabelRecord] = {}
    conflicting_paths = set()
    for record in sorted(records, key=lambda r: (*SPLITS, None).index(r.split)):
        if (first := by_photo.setdefault(record.photo_path, record)) is record:
            continue
        if {a[:4] for a in first.annotations} == {a[:4] for a in record.annotations}:
            if any(a.segmentation for a in record.annotations):  # `first` may have only the boxes
                first.annotations = record.annotations
            log.record_repair("equal labels in two records, read once", record.photo_path)
        else:
            conflicting_paths.add(record.photo_path)
            cause = f"{first.label_path} and {record.label_path} label it differently. Keep one."
            log.record_error(record.photo_path, cause)
    return [by_photo[p] for p in sorted(by_photo.keys() - conflicting_paths, key=lambda p: p.parts)]


def _drop_records_without_split(
    records: list[LabelRecord], log: ValidationLog
) -> list[LabelRecord]:
    """Exclude the records outside every split, if the dataset defines a train split."""
    if not any(record.split == "train" and record.annotations for record in records):
        return records
    for path in (record.photo_path for record in records if record.split is None):
        log.record_exclusion("labelled photos in none of the dataset's splits", path)
    return [record for record in records if record.split]


def _get_roboflow_key(record: LabelRecord) -> Hashable:
    """Return a key shared by the `name_jpg.rf.HASH.jpg` variants of a photo, however edited.

    Unrelated uploads share names such as `1.jpg`, so the name counts only within the directory,
    split and classes that Roboflow gives to all variants.
    """
    match = _ROBOFLOW_NAME.fullmatch(record.photo_path.stem)
    names = frozenset(normalise_name(annotation.name) for annotation in record.annotations)
    return (match[1], record.photo_path.parent, record.split, names) if match else None


def _make_sample(
    record: LabelRecord,
    size: tuple[int, int],
    class_names: list[str],
    name_to_label: dict[str, int],
) -> Sample:
    annotations = record.annotations
    columns = (  # NumPy converts short lists several times faster than torch
        np.array([a.box for a in annotations if a.box], np.float32).reshape(-1, 4),
        np.array([name_to_label[a.name] for a in annotations], np.int64),
        np.array([a.difficult for a in annotations], np.bool_),
    )
    boxes, labels, difficult = map(torch.from_numpy, columns)
    has_areas = any(a.area for a in annotations)
    areas = torch.tensor([a.area or torch.nan for a in annotations]) if has_areas else None
    segmentations = [a.segmentation for a in annotations]
    return Sample(
        record.photo_path,
        size,
        boxes,
        labels,
        difficult,
        class_names,
        record.mask,
        areas,
        segmentations if any(segmentations) else None,
    )
