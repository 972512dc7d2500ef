"""The Lightning side of the lesion detector and the leaf locator.

Shapes: an image is (3, H, W), uint8 or float in [0, 1]; a batch is any sequence of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from leafspot._utils.text import hash_names
from leafspot.errors import LeafspotError, UnitInterval, check_unit_interval
from leafspot.images.conversion import get_image_size
from leafspot.inference.network_predictors import BoxPredictor
from leafspot.metrics.detection import MeanAveragePrecision
from leafspot.models.checkpoint.migration import migrate_weights
from leafspot.models.detection.cuda_graphs import LossGraphs, sum_losses
from leafspot.models.detection.threshold import ThresholdFitter
from leafspot.models.detection.whole_leaves import find_whole_leaf_labels
from leafspot.models.relabelling import match_labels
from leafspot.models.trainable import TrainableModel
from leafspot.nn.nms import NMS
from leafspot.nn.statistics import control_statistics
from leafspot.ops.checks import check_pixel_range
from leafspot.results import Detections
from leafspot.structures import (
    BoxPredictions,
    DataRequest,
    DatasetInfo,
    DetectionTarget,
    Framing,
    ImageBatch,
    PackedBatch,
    TargetBatch,
    Task,
)

type Images = Sequence[Tensor] | ImageBatch
type Target = Mapping[str, Tensor]
type Batch = tuple[Sequence[Tensor], Sequence[Target]]

_INITIAL_THRESHOLD = 0.5
_SCORE_NOISE = 0.25  # over √photos, how far the best of many epochs exceeds an equal one by chance


class DetectionModel(TrainableModel[Detections]):
    """A subclass implements `_compute_losses` and `detect`.

    Attributes:
        framing: The scale and tile size that the model was trained at, which `predict` repeats.
        whole_leaf_labels: The classes whose training boxes are whole leaves, not lesions.
    """

    task, predictor_class = Task.LESION_DETECTION, BoxPredictor
    backbone_lr_multiplier = 0.4
    default_framing = Framing(640, 640)  # until training sets `framing`
    max_fitted_threshold = 1.0
    strides: list[int]
    nms_iou: Any = UnitInterval()
    _excluded_attributes = TrainableModel._excluded_attributes | {"framing", "whole_leaf_labels"}

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        nms_iou: float,
        score_threshold: float | None,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        super().__init__(class_names, learning_rate, weight_decay)
        self.nms, self.nms_iou, self.score_threshold = NMS(), nms_iou, score_threshold
        self.framing: Framing | None = None
        self.whole_leaf_labels: list[int] = []
        self._fitted_threshold, self._threshold_fitter = _INITIAL_THRESHOLD, ThresholdFitter()
        self._loss_graphs = LossGraphs()

    @property
    def score_threshold(self) -> float:
        """The minimum score that `predict` reports. Set it to override `fit`, or None to undo."""
        override = vars(self)["score_threshold"]
        return self._fitted_threshold if override is None else override

    @score_threshold.setter
    def score_threshold(self, value: float | None) -> None:
        override = None if value is None else check_unit_interval("score_threshold", value)
        vars(self)["score_threshold"] = override  # where it is saved like any attribute

    @property
    def size_divisor(self) -> int:
        """The network's inputs are padded to multiples of this."""
        return max(*self.strides, 32)

    def pad_images(self, images: Images) -> ImageBatch:
        """Move (3, H, W) images to the model's device, pad them and validate their range."""
        if not isinstance(images, ImageBatch):
            images = ImageBatch.from_images([i.to(self.device) for i in images], self.size_divisor)
            check_pixel_range(images.pixels)
        return images

    def detect(self, images: Sequence[Tensor]) -> list[BoxPredictions]:
        raise NotImplementedError

    def _compute_losses(self, images: Images, targets: TargetBatch) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, images: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        """Return `boxes`, `scores` and `labels` for each image, unresized and with no threshold.

        Args:
            images: A (3, H, W) tensor for each image, uint8 or float in [0, 1].

        Returns:
            A dict for each image, with tensors of the shapes (N, 4), (N,) and (N,), best first.
        """
        with control_statistics(self, len(images), warm_up=False):
            return [predictions._asdict() for predictions in self.detect(images)]

    def losses(
        self, images: Images, truths: Sequence[DetectionTarget | Target] | TargetBatch
    ) -> dict[str, Tensor]:
        """Compute the terms whose sum is the training loss. Override it to add or weight terms.

        Args:
            images: A (3, H, W) tensor in [0, 1] for each image, or an `ImageBatch`.
            truths: For each image, a dict of `boxes` (N, 4), `labels` (N,) and optionally
                `iscrowd` (N,), as in a DataLoader's batch; or a `TargetBatch`. With both batch
                types, no tensor value is read on the host.

        Returns:
            Scalars by name.

        Raises:
            LeafspotError: A label does not index `class_names`.

        Examples:
            >>> terms = detector.losses(*next(iter(data.train_dataloader())))
            >>> sum(terms.values()).backward()
        """
        if self.training:
            self._is_untrained = False
            self._record_framing(images, truths)
        if not isinstance(truths, TargetBatch):
            truths = TargetBatch.from_targets(self._convert_targets(truths, split=""))
        with control_statistics(self, len(truths.boxes), warm_up=True):
            return self._compute_losses(images, truths)

    def _record_framing(self, images: Images, targets: Sequence[Any]) -> None:
        if isinstance(targets[0], Mapping) and "framing" in targets[0]:
            self.framing = Framing(*targets[0]["framing"].tolist())
        elif self.framing is None:  # a user's own dataset: repeat the size that it trains at
            tensors = [images.pixels] if isinstance(images, ImageBatch) else images
            long_side = max(max(tensor.shape[-2:]) for tensor in tensors)
            self.framing = Framing(long_side, long_side)

    def _convert_targets(self, targets: Sequence[Any], split: str) -> list[DetectionTarget]:
        return [
            DetectionTarget(*(column.to(self.device) for column in target))
            if isinstance(target, DetectionTarget)
            else DetectionTarget.from_dict(self.map_target(target, split))
            for target in targets
        ]

    def map_target(self, target: Any, split: str) -> dict[str, Tensor]:
        """Return a target of `split`'s dataset with this model's labels, on its device."""
        if isinstance(target, Tensor):
            raise TypeError("A detector's targets need boxes. Class directories need a classifier.")
        if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
            raise LeafspotError(
                "A detector's targets are dicts with boxes and labels. Masks, as in "
                "MaskDataModule, score a ChanVeseSegmenter or a SeverityEstimator."
            )
        labels = target["labels"]
        if split not in self._label_maps and "class_hashes" in target:
            hashes, data_hashes = hash_names(self.class_names), target["class_hashes"].tolist()
            if set(data_hashes) <= set(hashes):  # otherwise the user has relabelled them
                labels = labels.new_tensor(list(map(hashes.index, data_hashes)))[labels]
        columns = {key: target[key] for key in ("boxes", "iscrowd") if key in target}
        columns["labels"] = self.map_to_model_labels(labels, split)
        return {key: column.to(self.device) for key, column in columns.items()}

    def make_data_request(self) -> DataRequest:
        return DataRequest(self.framing, self.fit_fingerprints, size_divisor=self.size_divisor)

    def apply_dataset_info(self, info: DatasetInfo | None, split: str) -> None:
        super().apply_dataset_info(info, split)
        if info and info.framing and self.trainer.state.fn == "fit":
            self.framing = info.framing
        if split == "train":
            self._threshold_fitter = ThresholdFitter(info.samples if info else ())
            if info and info.samples and self.task == Task.LESION_DETECTION:
                self.whole_leaf_labels = find_whole_leaf_labels(
                    info.samples, self._label_maps[split], self.whole_leaf_labels
                )

    def _relabel(self, class_names: list[str]) -> None:
        pairs = match_labels(class_names, self.class_names).items()
        self.whole_leaf_labels = [new for new, old in pairs if old in self.whole_leaf_labels]
        super()._relabel(class_names)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self._threshold_fitter.record_batch(batch)
        is_overridden = getattr(self.losses, "__func__", None) is not DetectionModel.losses
        if isinstance(batch, PackedBatch) and not (batch.lists or is_overridden):
            labels = self.map_to_model_labels(batch.targets.labels, "train")
            padded = batch.images, batch.targets._replace(labels=labels)
            loss, terms = self._loss_graphs.compute_losses(self, *padded)
        else:
            self._record_framing(batch[0], batch[1])
            images, targets = batch[0], self._convert_targets(batch[1], "train")
            if is_overridden:
                loss, terms = sum_losses(self.losses(images, targets))
            else:
                padded = self.pad_images(images), TargetBatch.from_targets(targets)
                loss, terms = self._loss_graphs.compute_losses(self, *padded)
        self.log("train_loss", loss, prog_bar=True)
        self.log_dict({f"train_{name}": term for name, term in terms.items()})
        return loss

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        self._update_threshold(None, 0)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._threshold_fitter, self._loss_graphs = ThresholdFitter(), LossGraphs()

    def make_metric(self) -> MeanAveragePrecision:
        return MeanAveragePrecision()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate_batch(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate_batch(batch, "test")

    def _evaluate_batch(self, batch: Batch, split: str) -> None:
        images, targets = batch[0], [self.map_target(target, split) for target in batch[1]]
        outputs = self.predictor.detect_multiscale(images, list(map(get_image_size, images)))
        self.update_metric([output._asdict() for output in outputs], targets)

    def on_validation_epoch_end(self) -> None:
        metric = self._log_epoch_metrics("val")
        photo_count = self.log_validation_photo_count(metric.image_count)
        tolerance = _SCORE_NOISE / max(photo_count, 1) ** 0.5
        self.log("validation_tolerance", tolerance, logger=False, sync_dist=True, reduce_fx="max")
        self._update_threshold(metric, photo_count)

    def on_test_epoch_end(self) -> None:
        self._log_epoch_metrics("test")

    def _log_epoch_metrics(self, split: str) -> MeanAveragePrecision:
        metrics = (metric := self.pop_metric()).compute()
        if split == "val":
            metrics["score"] = (metrics["map_50"] + metrics["map"]) / 2
        if metric.box_count:
            self.log_metrics(metrics, split, "map_50")
        return metric

    def _update_threshold(self, metric: MeanAveragePrecision | None, photo_count: float) -> None:
        if self.is_fitting:
            threshold = self._threshold_fitter.fit_threshold(self, metric, photo_count)
            self._fitted_threshold = min(
                self._fitted_threshold if threshold is None else threshold,
                self.max_fitted_threshold,
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        migrate_weights(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_fitted_state(self) -> dict[str, Any]:
        return super().get_fitted_state() | {
            "framing": self.framing and list(map(int, self.framing)),
            "fitted_threshold": self._fitted_threshold,
            "whole_leaf_labels": list(self.whole_leaf_labels),
        }

    def set_fitted_state(self, state: Mapping[str, Any]) -> None:
        super().set_fitted_state(state)
        self.framing = state["framing"] and Framing(*state["framing"])
        self._fitted_threshold = state["fitted_threshold"]
        self.whole_leaf_labels = list(state["whole_leaf_labels"])
