"""The base class of models with weights."""

import copy
import json
import math
import multiprocessing
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from leafspot._utils.arguments import get_changed_attributes
from leafspot._utils.serialisation import is_unserialisable
from leafspot._utils.text import map_class_names, validate_class_names
from leafspot.errors import LeafspotError
from leafspot.images.fingerprints import (
    Fingerprints,
    deserialise_fingerprints,
    merge_fingerprints,
    serialise_fingerprints,
)
from leafspot.images.sources import Source
from leafspot.models import fitting, optimisation, relabelling
from leafspot.models.base import BaseModel
from leafspot.models.checkpoint.config import FITTED_STATE_KEY, encode_fitted_state
from leafspot.models.dataset_info import get_dataset_info
from leafspot.nn.heads import ClassHead
from leafspot.nn.statistics import restore_fused_activations
from leafspot.ops.checks import check_finite
from leafspot.results import Result
from leafspot.structures import DatasetInfo

_OPTIMISER_SETTINGS = ("learning_rate", "weight_decay")
_device_lock = threading.Lock()


class TrainableModel[R: Result](BaseModel[R]):
    """A model with a backbone, an optimiser, and classes that are matched to the data's by name.

    Attributes:
        history: For each epoch so far, the mean training loss and the validation metrics.
    """

    backbone: nn.Module
    backbone_lr_multiplier: float
    head: ClassHead
    _excluded_attributes = frozenset({"fit_fingerprints", "history"})
    _may_use_accelerator = False

    def __init__(
        self, class_names: Iterable[str], learning_rate: float, weight_decay: float
    ) -> None:
        class_names = validate_class_names(class_names)
        if is_unserialisable(self._arguments.get("class_names")):  # such as a generator
            self._arguments["class_names"] = list(class_names)
        super().__init__()
        self.class_names = class_names
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.fit_fingerprints: dict[str, Fingerprints] = {}
        self.history: list[dict[str, float]] = []
        self._label_maps: dict[str, list[int]] = {}
        self._epoch_losses: list[Tensor] = []
        self._is_untrained, self._is_trainer_reused = True, False
        self._optimiser_settings: Mapping[str, float] = {}  # those of the optimiser's state
        self._validation_photo_count = self._setup_time = math.inf
        self._validation_interval: int | None = 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIMISER_SETTINGS and "_initial_attributes" in vars(self):
            self._provided_arguments.add(name)  # even if it is set to its default
        if name == "head":
            relabelling.assign_head(self, value)
        else:
            super().__setattr__(name, value)

    def with_classes(self, class_names: list[str]) -> Self:
        """Return a copy to train further on other classes.

        Args:
            class_names: The new classes. Those that this model has keep their weights.

        Returns:
            A new model. This one does not change.

        Raises:
            LeafspotError: A tensor outside the head, or a head's argument, is indexed by class.

        Examples:
            >>> classifier.with_classes(["aphid", "blight", "rust"]).class_names
            ['aphid', 'blight', 'rust']
        """
        model = copy.deepcopy(self)
        model._relabel(validate_class_names(class_names))
        return model

    def _relabel(self, class_names: list[str]) -> None:
        relabelling.relabel_model(self, class_names)

    def _apply_class_names(self, class_names: list[str]) -> Self:
        return relabelling.reorder_or_rename_classes(self, class_names)

    def allow_accelerator(self) -> None:
        self._may_use_accelerator = True

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._may_use_accelerator = False  # `to`, `cpu` or a Trainer chooses the device
        return super()._apply(fn, recurse)

    def train(self, mode: bool = True) -> Self:
        self._is_untrained &= not mode  # a user's own training loop begins with this call
        self._may_use_accelerator &= not mode
        return super().train(mode)

    def stream(self, source: Source, **options: Any) -> Iterator[Any]:
        if self._is_untrained:
            warnings.warn(
                f"{type(self).__name__} has untrained weights. Call trainer.fit(model, data) or "
                "leafspot.load_model(path) before predict().",
                stacklevel=3,
            )
        with _device_lock, torch.inference_mode(False):
            # Not sooner: a notebook cannot fork training processes once CUDA has started.
            if self._may_use_accelerator and torch.cuda.is_available():
                self.cuda()
        return super().stream(source, **options)

    def apply_dataset_info(self, info: DatasetInfo | None, split: str) -> None:
        """Build the label map for `split` and, during `fit`, record `info.fingerprints`.

        It is called before the first batch. `info` is None for a user's own dataset, whose labels
        index `class_names`.
        """
        self._label_maps.pop(split, None)
        if split == "val":
            self._validation_photo_count = (info and len(info.fingerprints)) or math.inf
        if info is None:
            return
        self._label_maps[split] = self.make_label_map(info.class_names)
        if self.trainer.state.fn == "fit" and len(info.fingerprints):
            previous = self.fit_fingerprints.get(split, info.fingerprints)
            self.fit_fingerprints[split] = merge_fingerprints([previous, info.fingerprints])

    def make_label_map(self, class_names: Sequence[str]) -> list[int]:
        """Return this model's label for each of a dataset's `class_names`."""
        return map_class_names(class_names, self.class_names)

    def map_to_model_labels(self, labels: Tensor, split: str) -> Tensor:
        """Return the `labels` of `split`'s dataset as indices into this model's `class_names`."""
        if not isinstance(labels, Tensor):
            raise TypeError(
                f"labels must be a tensor, not a {type(labels).__name__}. To train a classifier "
                "on a box dataset, use data.photo_labels()."
            )
        labels = labels.long()
        if split in self._label_maps:
            return labels.new_tensor(self._label_maps[split])[labels]
        if ((labels < 0) | (labels >= len(self.class_names))).any():
            raise LeafspotError(
                f"labels must index {self.class_names} from 0, with no background class, "
                f"but a batch has {labels.unique().tolist()}."
            )
        return labels

    def setup(self, stage: str) -> None:
        self._setup_time = time.monotonic()
        if stage == "fit":
            fitting.reject_stochastic_weight_averaging(self.trainer)
            self._is_trainer_reused = fitting.has_fitted_another_model(self.trainer)
            self._optimiser_settings = {}
            owner = next(cls for cls in type(self).__mro__ if "forward" in vars(cls))
            if not owner.__module__.startswith("leafspot."):
                raise LeafspotError(
                    f"{owner.__name__} overrides forward, which training and predict do not call. "
                    "Override the head's forward, a classifier's pool, or a detector's losses."
                )
        super().setup(stage)

    def on_fit_start(self) -> None:
        fitting.reject_reused_trainer(self.trainer, self._is_trainer_reused)
        if not self.training:  # Lightning would train in evaluation mode
            self.train()
        restore_fused_activations(self)
        self._validation_interval = self.trainer.check_val_every_n_epoch
        settings = {name: getattr(self, name) for name in _OPTIMISER_SETTINGS}
        self._optimiser_settings = settings | dict(self._optimiser_settings)
        changed = get_changed_attributes(self)
        self.hparams.update({name: changed[name] for name in self.hparams.keys() & changed})

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters for loggers, with the attributes changed since construction."""
        hparams, changed = super().hparams_initial, get_changed_attributes(self)
        changed["class_names"] = list(self.class_names)
        hparams.update({name: changed[name] for name in hparams.keys() & changed})
        return hparams

    def on_train_start(self) -> None:
        self._is_untrained = False
        self.history, self._epoch_losses = self.history[: self.current_epoch], []
        self.apply_dataset_info(get_dataset_info(self.trainer.train_dataloader), "train")
        if fitting.is_finding_learning_rate(self.trainer):
            self.trainer.limit_val_batches = 0  # the finder restores it
            return
        optimisation.rescale_optimisers(self.trainer, self._optimiser_settings, self)
        fitting.add_preparation_time(self.trainer, max(time.monotonic() - self._setup_time, 0))

    def on_validation_start(self) -> None:
        self._epoch_metric = None  # a subclass may override the hook that pops it
        self.apply_dataset_info(get_dataset_info(self.trainer.val_dataloaders), "val")

    def on_test_start(self) -> None:
        self.apply_dataset_info(get_dataset_info(self.trainer.test_dataloaders), "test")

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if outputs:
            loss = outputs["loss"].detach() * self.trainer.accumulate_grad_batches
            self._epoch_losses.append(loss)
            if self.is_fitting:
                check_finite(loss, f"the loss of step {self.global_step}")
        fitting.validate_after_final_step(self.trainer, batch_idx)

    def on_train_epoch_end(self) -> None:
        if self._epoch_losses:
            logged = self.trainer.callback_metrics.items()
            metrics = {name: float(value) for name, value in logged if name.startswith("val_")}
            mean_loss = float(torch.stack(self._epoch_losses).mean())
            self.history.append({"train_loss": mean_loss} | metrics)
            self._epoch_losses = []
        if self.is_fitting:  # the last step's loss was computed before its update
            norm = nn.utils.get_total_norm([p.detach() for p in self.parameters()])
            check_finite(norm, "the weights")

    def on_fit_end(self) -> None:
        self.trainer.check_val_every_n_epoch = self._validation_interval

    def teardown(self, stage: str) -> None:
        restore_fused_activations(self)
        if self.trainer.strategy.root_device.type == "cuda":
            self.allow_accelerator()

    @property
    def is_fitting(self) -> bool:
        """Whether `fit` is running, outside its sanity check and the learning-rate finder."""
        is_trial = self.trainer.sanity_checking or fitting.is_finding_learning_rate(self.trainer)
        return self.trainer.state.fn == "fit" and not is_trial

    def log_validation_photo_count(self, sample_count: int) -> float:
        """Log and return the number of photos, from which `BestWeights` judges `val_score`."""
        photo_count = float(min(self._validation_photo_count, sample_count))
        self.log(
            "validation_photo_count", photo_count, logger=False, sync_dist=True, reduce_fx="max"
        )
        return photo_count

    def get_hidden_weights(self) -> list[Tensor]:
        """Return the weight matrices outside the backbone that Muon trains, in place of AdamW."""
        return []

    def configure_optimizers(self) -> Any:
        return optimisation.make_optimiser(self)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        optimisation.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def get_fitted_state(self) -> dict[str, Any]:
        items = self.fit_fingerprints.items()
        return {"fit_fingerprints": {split: serialise_fingerprints(v) for split, v in items}}

    def set_fitted_state(self, state: Mapping[str, Any]) -> None:
        items = state["fit_fingerprints"].items()
        self.fit_fingerprints = {split: deserialise_fingerprints(v) for split, v in items}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        trainer = fitting.find_trainer(self)
        # `ddp_spawn` returns only the state dict to its caller.
        is_returned = trainer and trainer.state.finished and multiprocessing.parent_process()
        entries = {"history": self.history} if is_returned else {}
        destination[prefix + FITTED_STATE_KEY] = encode_fitted_state(self, **entries)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._is_untrained = False
        if (encoded := state_dict.pop(prefix + FITTED_STATE_KEY, None)) is not None:
            saved_state = json.loads(encoded.to("cpu", torch.uint8).numpy().tobytes())
            if any(key.startswith(f"{prefix}{self.head_path}.") for key in state_dict):
                relabelling.check_class_order(saved_state["class_names"], self.class_names)
            self.set_fitted_state(self.get_fitted_state() | saved_state[FITTED_STATE_KEY])
            self.history = saved_state.get("history", self.history)
        super()._load_from_state_dict(state_dict, prefix, *args)
