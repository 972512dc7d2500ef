"""Recognise the classes whose boxes are whole leaves, not lesions."""

import math
from collections.abc import Sequence

import torch

from leafspot.ops.boxes import compute_box_areas
from leafspot.structures import Sample

_MIN_AREA_FRACTION = 0.3  # of the image; the median box of the largest lesions covers 0.17
_MIN_BOX_COUNT = 3


def find_whole_leaf_labels(
    samples: Sequence[Sample], label_map: Sequence[int], previous_labels: Sequence[int]
) -> list[int]:
    """Return the model's labels. A class with too few boxes keeps its `previous_labels` status."""
    fractions = torch.cat([compute_box_areas(s.boxes) / math.prod(s.size) for s in samples])
    labels = torch.tensor(label_map)[torch.cat([sample.labels for sample in samples])]
    labels[torch.cat([sample.difficult for sample in samples])] = -1
    return [
        label
        for label in sorted({*label_map, *previous_labels})
        if (
            fractions[labels == label].median() >= _MIN_AREA_FRACTION
            if (labels == label).sum() >= _MIN_BOX_COUNT
            else label in previous_labels
        )
    ]
