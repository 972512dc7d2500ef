"""Converting another library's predictions to results, so that the same code evaluates them."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from leafspot._utils.text import map_class_names
from leafspot.data.modules.base import PhotoDataModule
from leafspot.data.modules.detection import DetectionDataModule
from leafspot.data.modules.masks import MaskDataModule
from leafspot.errors import DataError, DataWarning
from leafspot.evaluation.evaluators.detection import compute_sample_overlaps
from leafspot.evaluation.prediction_table import make_table_predictor
from leafspot.images.decoding import Photo, open_photo
from leafspot.images.packed_mask import PackedMask
from leafspot.inference.stages import make_leaf
from leafspot.metrics.detection import fit_score_threshold, match_detections
from leafspot.results import Detections, Diagnosis, FieldDiagnosis, Segmentation, Severity
from leafspot.structures import Task

_ROUNDING_TOLERANCE = 1e-4
_ASPECT_RATIO_TOLERANCE = 0.05


class ExternalModelAdapter:
    """Gives a model's interface to a function of a photo, or to a table in `to_table`'s format.

    `task` follows from the data. On masks, it becomes severity if the predictions are percentages.
    """

    history, size_bytes = (), 0

    def __init__(
        self, source: Callable[[Any], Any] | pd.DataFrame, data: PhotoDataModule, split: str
    ) -> None:
        self.class_names, self.data, self.task = data.class_names, data, Task.CLASSIFICATION
        self.fit_fingerprints: dict[str, Any] = {}
        self._mask_tasks: set[Task] = set()
        if isinstance(data, DetectionDataModule):
            self.task = Task.LESION_DETECTION
        elif isinstance(data, MaskDataModule):
            self.task = Task.LEAF_SEGMENTATION
        if isinstance(source, pd.DataFrame):
            source = make_table_predictor(source, data, split, self.task)
        self._predict_photo = source

    @property
    def score_threshold(self) -> float:
        """The threshold fitted on the validation split, as leafspot's detectors fit theirs."""
        label_map = range(len(self.class_names))
        overlaps = [
            compute_sample_overlaps(self._make_result(entry.sample.path), entry.sample, label_map)
            for entry in self.data.held_out("val")
        ]
        if (threshold := fit_score_threshold(match_detections(overlaps))) is None:
            warnings.warn(
                "No validation predictions set a threshold, so precision, recall and counts take "
                "every box. Add predictions of the validation photos, or pass score_threshold=.",
                DataWarning,
                stacklevel=3,
            )
        return threshold or 0.0

    def predict(self, photos: Sequence[Photo], score_threshold: float | None = None) -> list[Any]:
        """Return every box, whatever `score_threshold` is: the evaluator applies it."""
        return list(map(self._make_result, photos))

    def _make_result(self, photo: Photo) -> Any:
        prediction = self._predict_photo(photo)
        with open_photo(photo) as image:
            size = image.size
        if self.task is Task.LESION_DETECTION:
            return Detections(photo, size, self.class_names, *self._parse_boxes(photo, prediction))
        if self.task is not Task.CLASSIFICATION:
            return self._parse_mask_or_percent(photo, size, prediction)
        if prediction is None:
            return FieldDiagnosis(photo, size, self.class_names, None)
        probabilities = self._parse_probabilities(photo, prediction)
        return Diagnosis(photo, size, self.class_names, probabilities, unsure=False)

    def _parse_probabilities(self, photo: Photo, prediction: Any) -> dict[str, float]:
        """Accept a class name, a label, a vector of probabilities, or a mapping to them."""
        if isinstance(prediction, pd.Series):
            prediction = prediction.to_dict()
        prediction = prediction.squeeze().tolist() if hasattr(prediction, "squeeze") else prediction
        if isinstance(prediction, list | tuple):
            if len(prediction) != len(self.class_names):
                raise DataError(f"{photo}: needs a probability for each of {self.class_names}.")
            prediction = dict(enumerate(prediction))
        probabilities = prediction if isinstance(prediction, Mapping) else {prediction: 1.0}
        values = list(map(float, probabilities.values()))
        if not values or not all(map(math.isfinite, values)):
            raise DataError(f"{photo}: its probabilities are not all numbers: {values}.")
        _check_probabilities(photo, "probabilities", torch.tensor(values))
        labels = self._parse_labels(photo, probabilities)
        return {self.class_names[label]: value for label, value in zip(labels, values, strict=True)}

    def _parse_boxes(self, photo: Photo, prediction: Any) -> list[torch.Tensor]:
        if not (isinstance(prediction, Mapping) and {"boxes", "scores", "labels"} <= {*prediction}):
            raise DataError(f"{photo}: its prediction must be a dict of boxes, scores and labels.")
        boxes = torch.as_tensor(prediction["boxes"]).detach().float().cpu()
        if boxes.numel() and boxes.shape[-1:] != (4,):
            raise DataError(f"{photo}: boxes must have the shape (N, 4), not {tuple(boxes.shape)}.")
        boxes = boxes.reshape(-1, 4)
        scores = torch.as_tensor(prediction["scores"]).detach().float().cpu().reshape(-1)
        labels = torch.tensor(self._parse_labels(photo, prediction["labels"]), dtype=torch.long)
        is_valid = (boxes[:, :2] <= boxes[:, 2:]).all() and scores.isfinite().all()
        if not (is_valid and len(boxes) == len(scores) == len(labels)):
            raise DataError(f"{photo}: each box must be x1, y1, x2, y2, with a score and a label.")
        if len(boxes) and boxes.max() <= 1:
            raise DataError(f"{photo}: its boxes lie in [0, 1]. Give them in pixels of the photo.")
        _check_probabilities(photo, "scores", scores)
        return [boxes, scores, labels]

    def _parse_labels(self, photo: Photo, labels: Any) -> list[int]:
        """Accept class names, or indices into the data's `class_names`."""
        values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
        if all(isinstance(value, str) for value in values):
            message = "The predictions have classes that the data lacks"
            return map_class_names(values, self.class_names, message)
        if not all(value in range(len(self.class_names)) for value in values):
            raise DataError(f"{photo}: labels must index {self.class_names} from 0, not {values}.")
        return [int(value) for value in values]

    def _parse_mask_or_percent(self, photo: Photo, size: tuple[int, int], prediction: Any) -> Any:
        prediction = np.array(prediction) if isinstance(prediction, Image.Image) else prediction
        values = torch.as_tensor([] if prediction is None else prediction).detach().cpu().squeeze()
        self.task = Task.LEAF_SEGMENTATION if values.ndim else Task.SEVERITY
        self._mask_tasks.add(self.task)
        if values.ndim not in (0, 2) or len(self._mask_tasks) > 1:
            raise DataError(
                f"{photo}: the predictions must be one (H, W) mask each, or one percentage each. "
                "For a leaf that was not found, give an empty mask or NaN, respectively."
            )
        if values.ndim:
            if values.is_floating_point() and not ((values == 0) | (values == 255)).all():
                _check_probabilities(photo, "mask values", values)
            height, width = values.shape
            if abs(width / height * size[1] / size[0] - 1) > _ASPECT_RATIO_TOLERANCE:
                raise DataError(f"{photo}: the mask's size is {width, height}, the photo's {size}.")
            return Segmentation(photo, size, self.class_names, make_leaf(values > 0.5, size))
        if (percent := float(values)) < 0 or percent > 100 + _ROUNDING_TOLERANCE:
            raise DataError(f"{photo}: percent must be in [0, 100] or NaN, not {percent:g}.")
        empty = PackedMask(torch.zeros(1, 1, dtype=torch.bool))
        return Severity(photo, size, ["lesion"], 100, {"lesion": [percent]}, "px", [], empty, empty)


def _check_probabilities(photo: Photo, name: str, values: torch.Tensor) -> None:
    if not ((values >= 0) & (values <= 1 + _ROUNDING_TOLERANCE)).all():
        raise DataError(
            f"{photo}: its {name} must be in [0, 1], not from {values.min():g} to "
            f"{values.max():g}. Apply sigmoid or softmax to logits, and divide percentages by 100."
        )
