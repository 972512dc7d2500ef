"""Derive a classifier's catalog from a detector's. Splits and groups are kept, so nothing leaks."""

import copy
from dataclasses import replace

import torch

from leafspot._utils.text import is_healthy_class, normalise_name
from leafspot.data.catalog.index import Catalog
from leafspot.ops.boxes import compute_box_areas, compute_box_sizes
from leafspot.structures import Sample


def make_crop_catalog(catalog: Catalog, margin: float) -> Catalog:
    """Return an entry for each box that is not difficult, padded by `margin` times its size."""
    entries = []
    for entry in catalog.entries:
        sample = replace(entry.sample, areas=None, segmentations=None)
        padding = compute_box_sizes(sample.boxes) * margin
        boxes = sample.boxes + torch.cat([-padding, padding], dim=1)
        boxes = boxes.clamp(min=0).minimum(torch.tensor(sample.size * 2))
        for row in (~sample.difficult).nonzero():
            crop = replace(
                sample, boxes=boxes[row], labels=sample.labels[row], difficult=sample.difficult[row]
            )
            entries.append(replace(entry, sample=crop))
    return replace(catalog, entries=entries)


def make_photo_catalog(catalog: Catalog, healthy: str) -> Catalog:
    """Label each photo with the disease whose boxes have the largest area, or else as `healthy`."""
    log, names = copy.deepcopy(catalog.log), catalog.class_names
    healthy = next((n for n in names if normalise_name(n) == normalise_name(healthy)), healthy)
    diseases = {name for name in names if name != healthy and not is_healthy_class(name)}
    names = [name for name in names if name == healthy or name in diseases]
    if healthy not in names and any(diseases.isdisjoint(e.sample.names) for e in catalog.entries):
        names = sorted([*names, healthy]) if names == sorted(names) else [*names, healthy]
    entries = []
    for entry in catalog.entries:
        sample = entry.sample
        boxes, labels = sample.boxes[~sample.difficult], sample.labels[~sample.difficult]
        areas = {
            name: float(compute_box_areas(boxes[labels == label]).sum())
            for label, name in enumerate(catalog.class_names)
            if name in diseases and label in labels
        }
        if not areas and diseases.intersection(sample.names):
            log.record_exclusion("photos whose only lesions are difficult or ignored", sample.path)
            continue
        if len(areas) > 1:
            log.record_repair("several diseases, labelled with the largest in area", sample.path)
        labels = torch.tensor([names.index(max(areas, key=areas.__getitem__, default=healthy))])
        sample = Sample(sample.path, sample.size, torch.zeros(0, 4), labels, labels < 0, names)
        entries.append(replace(entry, sample=sample))
    return replace(catalog, class_names=names, entries=entries, log=log)
