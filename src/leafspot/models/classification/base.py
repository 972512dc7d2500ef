"""The base class of classifiers: class-balanced training, calibration and Grad-CAM.

Shapes: images (B, 3, H, W), features (B, F) from the backbone, embeddings (B, E) for the head,
logits (B, K).
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from leafspot.errors import UnitInterval
from leafspot.images.conversion import to_float
from leafspot.images.decoding import Photo
from leafspot.inference.network_predictors import ClassPredictor
from leafspot.metrics.classification import NO_PREDICTION, ClassificationMetrics
from leafspot.models.checkpoint.verification import make_probe_image
from leafspot.models.trainable import TrainableModel
from leafspot.nn.statistics import control_statistics
from leafspot.ops.checks import check_finite, check_pixel_range
from leafspot.ops.crops import resize_image
from leafspot.ops.grad_cam import compute_grad_cam
from leafspot.results import Diagnosis
from leafspot.structures import DataRequest, DatasetInfo, Framing, Task

type Images = Tensor | Sequence[Tensor]
type Batch = tuple[Images, Tensor]


def are_cached_features(inputs: Images) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 2


class ClassificationModel(TrainableModel[Diagnosis]):
    """A subclass sets `backbone`, `embedding` and `head`, and implements `pool`.

    Attributes:
        image_size: Photos are resized to this square, so that nothing is cropped away.
        temperature: Divides the logits. It is fitted on validation data.
        unsure_below: A diagnosis of lower probability is flagged.
    """

    task, predictor_class = Task.CLASSIFICATION, ClassPredictor
    head_path = "head"
    embedding: nn.Module
    label_smoothing = 0.1
    unsure_below: Any = UnitInterval()
    _excluded_attributes = TrainableModel._excluded_attributes | {"image_size", "temperature"}

    def __init__(
        self,
        class_names: Iterable[str],
        image_size: int,
        unsure_below: float,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        super().__init__(class_names, learning_rate, weight_decay)
        self.image_size, self.unsure_below, self.temperature = image_size, unsure_below, 1.0
        self._class_counts: list[int] = []

    def pool(self, feature_maps: Sequence[Tensor]) -> Tensor:
        """Return (B, F) features from the backbone's (B, C, H, W) `feature_maps`."""
        raise NotImplementedError

    def extract_features(self, images: Images) -> Tensor:
        """Return (B, F) features for images of any size."""
        return self.pool(self.backbone(self._stack_images(images)))

    def _embed_inputs(self, inputs: Images) -> Tensor:
        features = inputs if are_cached_features(inputs) else self.extract_features(inputs)
        return self.embedding(features)

    def _stack_images(self, images: Images) -> Tensor:
        shape = (self.image_size, self.image_size)
        images = [to_float(image.to(self.device)) for image in images]
        batch = torch.stack([i if i.shape[1:] == shape else resize_image(i, shape) for i in images])
        check_pixel_range(batch)
        return batch

    def forward(self, images: Images) -> Tensor:
        """Return (B, K) logits, before calibration.

        Args:
            images: (B, 3, H, W), or a sequence of (3, H, W); uint8 or float in [0, 1].
        """
        with control_statistics(self, len(images), warm_up=False):
            return self.head(self._embed_inputs(images))

    def classify(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return calibrated (B, K) probabilities and (B, E) embeddings.

        Args:
            images: A (3, H, W) tensor for each image, uint8 or float in [0, 1].
        """
        embeddings = self._embed_inputs(images)
        return (self.head(embeddings).float() / self.temperature).softmax(1), embeddings.float()

    def compute_probe_outputs(self) -> Any:
        return self.classify([make_probe_image(self.image_size, self.image_size)])

    def compute_heatmap(self, photo: Photo, class_name: str) -> Tensor:
        """Return Grad-CAM for one class: a coarse (H, W) map in [0, 1] that spans the photo.

        Args:
            photo: A `pathlib.Path`, PIL image, RGB array or tensor.
            class_name: One of `class_names`.
        """
        with self.inference_mode("32-true"), torch.enable_grad():
            images = self._stack_images([self.predictor.load_image(photo)[0]])
            feature_maps = self._extract_differentiable_maps(images)
            logits = self.head(self.embedding(self.pool(feature_maps)))[0]
            # Only a margin over the other classes is evidence: a common offset is arbitrary.
            margin = logits[self.class_names.index(class_name)] - logits.mean() * (len(logits) > 1)
            return compute_grad_cam(margin, feature_maps).cpu()

    def _extract_differentiable_maps(self, images: Tensor) -> list[Tensor]:
        return self.backbone(images.requires_grad_())

    def make_data_request(self) -> DataRequest:
        return DataRequest(Framing(self.image_size, self.image_size), self.fit_fingerprints)

    def apply_dataset_info(self, info: DatasetInfo | None, split: str) -> None:
        super().apply_dataset_info(info, split)
        if info and info.framing and self.trainer.state.fn == "fit":
            self.image_size = info.framing.image_size
        if split == "train" and self.global_step == 0:
            self._class_counts = [0] * len(self.class_names)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        labels = self.map_to_model_labels(batch[1], "train")
        with control_statistics(self, len(labels), warm_up=False):
            embeddings = self._embed_inputs(batch[0])
            logits = self.head(embeddings).float()
        losses = cross_entropy(
            logits, labels, reduction="none", label_smoothing=self.label_smoothing
        )
        weighted_loss = (losses * self._compute_sample_weights(labels)).mean()
        loss = weighted_loss + self.head.penalty(embeddings, labels)
        self.head.update(embeddings.detach(), labels)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def _compute_sample_weights(self, labels: Tensor) -> Tensor:
        """Weight all classes equally. Running counts work with any DataLoader."""
        counts = labels.bincount(minlength=len(self.class_names))
        if len(self._class_counts) == len(counts):
            counts += labels.new_tensor(self._class_counts)
        self._class_counts = counts.tolist()
        return counts.sum() / counts.count_nonzero() / counts[labels]

    def make_metric(self) -> ClassificationMetrics:
        return ClassificationMetrics(len(self.class_names))

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate_batch(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate_batch(batch, "test")

    def _evaluate_batch(self, batch: Batch, split: str) -> None:
        labels, logits = self.map_to_model_labels(batch[1], split), self(batch[0])
        check_finite(logits, "the logits")
        predictions = logits.argmax(1)
        if self.trainer.lightning_module is not self and self.trainer.state.fn != "fit":
            # A pipeline passes a black image where it finds no leaf, which counts as an error.
            has_leaf = torch.stack([image.any() for image in batch[0]]).bool()
            predictions = predictions.where(has_leaf.to(self.device), NO_PREDICTION)
        self.update_metric(logits, predictions, labels)

    def on_validation_epoch_end(self) -> None:
        metrics = (metric := self.pop_metric()).compute()
        temperature = float(metrics.pop("temperature"))
        # Accuracy on a few photos ties and jumps; the calibrated loss selects better weights.
        metrics["score"] = (-metrics.pop("calibrated_loss")).exp()
        self.log_metrics(metrics, "val", "balanced_accuracy")
        self.log_validation_photo_count(metric.image_count)
        if self.is_fitting:
            self.temperature = temperature

    def on_test_epoch_end(self) -> None:
        metrics = self.pop_metric().compute()
        del metrics["temperature"], metrics["calibrated_loss"]
        self.log_metrics(metrics, "test", "balanced_accuracy")

    def get_fitted_state(self) -> dict[str, Any]:
        return super().get_fitted_state() | {
            "image_size": int(self.image_size),
            "temperature": float(self.temperature),
            "class_counts": self._class_counts,
        }

    def set_fitted_state(self, state: Mapping[str, Any]) -> None:
        super().set_fitted_state(state)
        self.image_size = state["image_size"] or self.image_size
        self.temperature, self._class_counts = state["temperature"], list(state["class_counts"])
