"""Fingerprints of the photos that a model was fitted on, as the model stores them.

A fingerprint holds a checksum, keypoint geometry and signs of local cosine coefficients: no pixel
values, colours or magnitudes. `data/duplicates/features.py` computes it.
"""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

GRID_SIZE = 8
_STORED_KEYPOINT_COUNT = 80
_SPECTRUM_LENGTH = 146


def make_record_dtype(keypoint_count: int) -> np.dtype:
    """Return the layout of one photo's features. Unused and invalid descriptors are 0."""
    return np.dtype(
        [
            ("checksum", "<u8"),
            ("cells", "<u4", GRID_SIZE**2),
            ("poses", "<u8", 8),
            ("keypoints", [("descriptor", "<u8"), ("frame", "i1", (2, 3))], keypoint_count),
        ]
    )


RECORD_DTYPE = make_record_dtype(_STORED_KEYPOINT_COUNT)


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """One row a photo, in `records` or, if it was read from a format-1 file, in `spectra`."""

    records: np.ndarray = field(default_factory=lambda: np.zeros(0, RECORD_DTYPE))
    spectra: np.ndarray = field(default_factory=lambda: np.zeros((0, _SPECTRUM_LENGTH), "<f2"))

    def __len__(self) -> int:
        return len(self.records) + len(self.spectra)


def make_fingerprints(features: np.ndarray) -> Fingerprints:
    """Return the fingerprints of feature records: each distinct one, with its first keypoints."""
    features = features[np.unique(features["checksum"], return_index=True)[1]]
    records = np.zeros(len(features), RECORD_DTYPE)
    for name in ("checksum", "cells", "poses"):
        records[name] = features[name]
    records["keypoints"] = features["keypoints"][:, :_STORED_KEYPOINT_COUNT]
    return Fingerprints(records)


def merge_fingerprints(collections: Iterable[Fingerprints]) -> Fingerprints:
    """Return the union of `collections`."""
    collections = [Fingerprints(), *collections]
    records = make_fingerprints(np.concatenate([item.records for item in collections])).records
    spectra = np.unique(np.concatenate([item.spectra for item in collections]), axis=0)
    return Fingerprints(records, spectra)


def serialise_fingerprints(fingerprints: Fingerprints) -> dict[str, Any]:
    """Return `fingerprints` in JSON's types."""
    arrays = {"records": fingerprints.records, "float16": fingerprints.spectra}
    return {key: base64.b64encode(array.tobytes()).decode() for key, array in arrays.items()}


def deserialise_fingerprints(state: Mapping[str, Any]) -> Fingerprints:
    """Invert `serialise_fingerprints`. Format 1 has only the key `float16`."""
    records = np.frombuffer(base64.b64decode(state.get("records", "")), RECORD_DTYPE)
    spectra = np.frombuffer(base64.b64decode(state["float16"]), "<f2")
    return Fingerprints(records, spectra.reshape(-1, _SPECTRUM_LENGTH))
