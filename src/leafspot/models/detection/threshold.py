"""Fit a detection model's score threshold during `fit`."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from leafspot._utils.parallel import read_all
from leafspot.metrics.detection import MeanAveragePrecision, fit_score_threshold
from leafspot.models.epoch_metric import configure_metric_sync
from leafspot.models.fitting import MIN_VALIDATION_PHOTOS
from leafspot.structures import BoxPredictions, Sample

_INTERIM_IMAGE_COUNT, _FINAL_IMAGE_COUNT = 16, 96  # of the training images
_MAX_BOX_COUNT = 2000  # crowded images reach it sooner


class ThresholdFitter:
    """Uses the validation photos and, where those are too few, training photos as well.

    Args:
        training_samples: The whole photos behind the training views. Without them, as with a
            user's own dataset, the most recent batches are used.
    """

    def __init__(self, training_samples: Sequence[Sample] = ()) -> None:
        self.training_samples = training_samples
        self.recent_items: deque[tuple[Tensor, Any]] = deque(maxlen=_FINAL_IMAGE_COUNT // 2)
        self.is_validated, self.last_step = False, 0

    def record_batch(self, batch: tuple[Sequence[Tensor], Sequence[Any]]) -> None:
        if not (self.is_validated or self.training_samples):
            self.recent_items.extend(zip(*batch, strict=True))

    def fit_threshold(
        self, model: Any, validation: MeanAveragePrecision | None, photo_count: float
    ) -> float | None:
        """Return a new threshold, or None. `validation` has been computed on `photo_count`."""
        matches = [] if validation is None else [validation.matches]
        threshold = fit_score_threshold(*matches) if photo_count >= MIN_VALIDATION_PHOTOS else None
        self.is_validated |= threshold is not None
        # At the end, and whenever the step count has doubled, for the checkpoints before it.
        is_final, step = model.trainer.should_stop, model.global_step
        is_due = step > self.last_step and (is_final or step >= 2 * self.last_step)
        if self.is_validated or not is_due:
            return threshold
        self.last_step = step
        metric, box_count = configure_metric_sync(MeanAveragePrecision(), model.trainer), 0
        image_count = _FINAL_IMAGE_COUNT if is_final else _INTERIM_IMAGE_COUNT
        with model.inference_mode():
            for predictions, target in self._predict_training_images(model, image_count):
                metric.update([predictions._asdict()], [model.map_target(target, "train")])
                if (box_count := box_count + len(target["labels"])) >= _MAX_BOX_COUNT:
                    break
        metric.update([], [])  # a rank may have had no image
        metric.compute()
        return fit_score_threshold(metric.matches, *matches)

    def _predict_training_images(
        self, model: Any, count: int
    ) -> Iterator[tuple[BoxPredictions, Any]]:
        """Predict on whole photos: crops have fewer false positives for each lesion."""
        for image, target in list(self.recent_items)[-count:]:
            yield model.detect([image])[0], target
        samples = random.Random(0).sample(self.training_samples, len(self.training_samples))
        samples = samples[model.global_rank : count : model.trainer.world_size]
        images = read_all(model.predictor.load_image, [sample.path for sample in samples])
        for sample, (image, size) in zip(samples, images, strict=True):
            target = {"boxes": sample.boxes, "labels": sample.labels, "iscrowd": sample.difficult}
            yield model.predictor.detect_multiscale([image], [size])[0], target
