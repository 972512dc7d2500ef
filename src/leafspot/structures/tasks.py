"""The kinds of prediction."""

from enum import StrEnum, auto


class Task(StrEnum):
    """What a model predicts. Evaluators and export wrappers are looked up by `model.task`."""

    LESION_DETECTION = auto()
    LEAF_DETECTION = auto()
    CLASSIFICATION = auto()
    LEAF_SEGMENTATION = auto()
    FIELD_DIAGNOSIS = auto()
    SEVERITY = auto()
