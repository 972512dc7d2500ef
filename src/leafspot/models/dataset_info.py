"""Find the `DatasetInfo` behind a DataLoader."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset

from leafspot._utils.text import normalise_name
from leafspot.errors import LeafspotError
from leafspot.images.fingerprints import merge_fingerprints
from leafspot.structures import DatasetInfo


def get_dataset_info(loader: Any) -> DatasetInfo | None:
    """Return the merged info of `loader`'s datasets, or None if none of them is leafspot's."""
    if not (infos := list(_iter_infos(loader))):
        return None
    if len(class_lists := {tuple(map(normalise_name, info.class_names)) for info in infos}) > 1:
        raise LeafspotError(
            f"Concatenated datasets must be given the same class_names, not {sorted(class_lists)}."
        )
    return replace(
        infos[0],
        fingerprints=merge_fingerprints(info.fingerprints for info in infos),
        samples=[sample for info in infos for sample in info.samples],
    )


def _iter_infos(source: Any) -> Iterator[DatasetInfo]:
    if isinstance(info := getattr(source, "info", None), DatasetInfo):
        yield info
    elif isinstance(source, DataLoader | Subset):
        yield from _iter_infos(source.dataset)
    elif isinstance(source, ConcatDataset | list):
        for item in source if isinstance(source, list) else source.datasets:
            yield from _iter_infos(item)
