"""Plain values that pass between data and models.

Boxes are float `xyxy` in pixels of the EXIF-transposed, full-size image.
Labels index `class_names`.
"""

from leafspot.structures.annotations import Annotation, LabelRecord
from leafspot.structures.batches import PackedBatch
from leafspot.structures.geometry import Box, Polygon, RunLengthMask
from leafspot.structures.images import ImageBatch
from leafspot.structures.predictions import BoxPredictions, Leaf, PredictionBatch
from leafspot.structures.requests import DataRequest, FeatureEncoder, LeafExtractor
from leafspot.structures.samples import SPLITS, DatasetInfo, Framing, Sample
from leafspot.structures.targets import DetectionTarget, TargetBatch
from leafspot.structures.tasks import Task

__all__ = [
    "SPLITS",
    "Annotation",
    "Box",
    "BoxPredictions",
    "DataRequest",
    "DatasetInfo",
    "DetectionTarget",
    "FeatureEncoder",
    "Framing",
    "ImageBatch",
    "LabelRecord",
    "Leaf",
    "LeafExtractor",
    "PackedBatch",
    "Polygon",
    "PredictionBatch",
    "RunLengthMask",
    "Sample",
    "TargetBatch",
    "Task",
]
