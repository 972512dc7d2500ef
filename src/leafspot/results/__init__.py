"""The results that models return, one for each photo.

Boxes are float `xyxy` in pixels of the EXIF-transposed, full-size photo. Masks have that size too.
"""

from leafspot.results.base import BOX_COLUMNS, Result
from leafspot.results.detections import Detections
from leafspot.results.diagnosis import ClassPrediction, Diagnosis, FieldDiagnosis
from leafspot.results.segmentation import Segmentation
from leafspot.results.severity import DiseasedArea, LeafSeverity, Severity

__all__ = [
    "BOX_COLUMNS",
    "ClassPrediction",
    "Detections",
    "Diagnosis",
    "DiseasedArea",
    "FieldDiagnosis",
    "LeafSeverity",
    "Result",
    "Segmentation",
    "Severity",
]
