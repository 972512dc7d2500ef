"""The base class of every model: prediction, checkpoints and logging."""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import lightning
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from leafspot._utils.arguments import record_init_arguments
from leafspot._utils.files import write_atomically
from leafspot._utils.precision import Precision, make_autocast, use_mixed_precision
from leafspot.errors import CheckpointError, DataError
from leafspot.images.fingerprints import Fingerprints
from leafspot.images.sources import Source
from leafspot.inference.predictor import OnError, Predictor, collect_results
from leafspot.models import fitting
from leafspot.models.checkpoint import config as configs
from leafspot.models.checkpoint import hub, verification
from leafspot.models.checkpoint.files import read_checkpoint
from leafspot.models.epoch_metric import EpochMetric
from leafspot.results import Result
from leafspot.structures import DataRequest, Task

_requested_precision = ContextVar[Precision | None]("requested_precision", default=None)
_mode_lock = threading.Lock()
_reference_counts = Counter[nn.Module]()  # of the modules that were taken out of training mode


class BaseModel[R: Result](LightningModule):
    """A LightningModule that turns photos into results of type `R`, and reloads from one file.

    Attributes:
        task: The kind of prediction.
        class_names: The names that labels index.
        fit_fingerprints: Of the photos used in `fit`, under `"train"` and `"val"`.
        history: The logged metrics of each training epoch.
    """

    task: ClassVar[Task]
    predictor_class: ClassVar[type[Predictor[Any]]]
    stage_names: ClassVar[Sequence[str]] = ()  # attributes that hold a whole model, or None
    head_path: ClassVar[str] = ""  # of the submodule that is the `ClassHead`, if there is one
    class_names: list[str]
    fit_fingerprints: Mapping[str, Fingerprints] = {}
    history: Sequence[Mapping[str, float]] = ()
    _arguments: dict[str, Any]
    _provided_arguments: set[str]
    _excluded_attributes: frozenset[str] = frozenset()  # saved in another way

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        record_init_arguments(cls)

    def __init__(self) -> None:
        super().__init__()
        self._log_arguments(self._arguments)
        self._excluded_attributes |= {"class_names", *self.stage_names}
        self._pinned_attributes: set[str] = set()  # which a resumed run does not overwrite
        self._verified_structure: dict[str, str] = {}
        self._epoch_metric: EpochMetric | None = None

    def _log_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Set Lightning's hyperparameters, which go to loggers. Loading does not read them."""
        # From this frame Lightning finds no constructor, whose arrays it would compare.
        self.save_hyperparameters(dict(arguments))

    @property
    def predictor(self) -> Any:
        """The `Predictor` behind `predict` and `stream`."""
        return self.predictor_class(self)

    @property
    def size_bytes(self) -> int:
        """The size of the weights."""
        return sum(tensor.nbytes for tensor in self.state_dict().values())

    def predict(self, source: Source, *, on_error: OnError = "raise", **options: Any) -> list[R]:
        """Return one result for each photo, in order.

        Args:
            source: A path, directory, PIL image, (H, W, 3) RGB array or (3, H, W) tensor, or any
                iterable of them.
            on_error: Unreadable photos never cost the others' results. With `"raise"`, one error
                at the end names them all. With `"skip"`, a warning does.
            **options: `precision`, `"32-true"` or `"bf16-mixed"`, is by default the fastest that
                the device supports. Detectors, locators and `SeverityEstimator` take
                `score_threshold`. Classifiers and `FieldDiagnoser` take `flips=True`, which
                averages four mirror images. `SeverityEstimator` takes `pixels_per_mm`.

        Returns:
            `Detections`, `Diagnosis`, `Segmentation`, `FieldDiagnosis` or `Severity` objects.

        Raises:
            PredictionError: Some photos are unreadable. Its `results` holds the others' results.

        Examples:
            >>> [type(result).__name__ for result in detector.predict(photos)]
            ['Detections', 'Detections']
        """
        return collect_results(self.stream(source, **options), on_error)

    def stream(self, source: Source, **options: Any) -> Iterator[R | DataError]:
        """Predict lazily, in constant memory.

        Args:
            source: As for `predict`.
            **options: As for `predict`.

        Returns:
            An iterator of each photo's result, or of a `DataError` if the photo is unreadable.

        Examples:
            >>> [type(item).__name__ for item in classifier.stream([photos[0], "missing.jpg"])]
            ['Diagnosis', 'DataError']
        """
        return self.predictor.stream(source, **options)

    @contextmanager
    def inference_mode(self, precision: Precision | None = None) -> Iterator[None]:
        """Enter evaluation mode without gradients. Stages inherit `precision`.

        A module returns to training mode when the last thread that uses it has left.
        """
        precision = precision or _requested_precision.get()
        autocast = make_autocast(self.device.type, precision)
        with _mode_lock:
            modules = [m for m in self.modules() if m.training or m in _reference_counts]
            _reference_counts.update(modules)
            for module in modules:
                vars(module)["training"] = False  # `setattr` is slow for hundreds of modules
        try:
            with _requested_precision.set(precision), torch.no_grad(), autocast:
                yield
        finally:
            with _mode_lock:
                _reference_counts.subtract(modules)
                for module in modules:
                    if not _reference_counts[module]:
                        del _reference_counts[module]
                        vars(module)["training"] = True

    def predict_step(self, batch: Any, batch_idx: int = 0) -> list[R]:
        """Return results for a batch of paths or images, or for a training batch's images."""
        has_targets = isinstance(batch, tuple | list) and len(batch) == 2 and _is_targets(batch[1])
        return self.predict(batch[0] if has_targets else batch)

    def make_data_request(self) -> DataRequest:
        """Return what this model needs from a DataModule."""
        return DataRequest(fit_fingerprints=self.fit_fingerprints)

    def get_stage_models(self) -> dict[str, BaseModel[Any]]:
        """Return the stages that are leafspot's torch models, by name."""
        stages = {name: getattr(self, name) for name in self.stage_names}
        return {name: stage for name, stage in stages.items() if isinstance(stage, BaseModel)}

    def get_fitted_state(self) -> dict[str, Any]:
        """Return the JSON values that training sets, beside the weights."""
        return {}

    def set_fitted_state(self, state: Mapping[str, Any]) -> None:
        """Apply a result of `get_fitted_state`."""

    def compute_probe_outputs(self) -> Any:
        """Return tensors that depend on every submodule, for a fixed input."""

    def allow_accelerator(self) -> None:
        """Let the next prediction move the weights to a GPU, unless they are moved before."""

    def get_config(self) -> dict[str, Any]:
        """Return everything but the weights, in JSON's types."""
        return configs.make_config(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **overrides: Any) -> Self:
        """Return the model that `config` describes, with untrained weights and no download.

        Args:
            config: A result of `get_config`.
            **overrides: Replace saved constructor arguments, as in `load_from_checkpoint`.
        """
        return configs.build_model(cls, BaseModel, config, overrides)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `load_from_checkpoint`, without a Trainer or its optimiser's state.

        Args:
            path: The file. It is replaced atomically.

        Raises:
            CheckpointError: Loading the file would give a different model.

        Examples:
            >>> classifier.save("model.ckpt")
        """
        verification.check_rebuildable(self)
        checkpoint = {
            "state_dict": self.state_dict(),
            "pytorch-lightning_version": lightning.__version__,
        }
        self.on_save_checkpoint(checkpoint)
        with write_atomically(path) as temporary_path:
            torch.save(checkpoint, temporary_path)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        map_location: Any = None,
        strict: bool | None = True,
        weights_only: bool | None = True,
        **overrides: Any,
    ) -> Self:
        """Rebuild a model from one file, offline, without running any code from the file.

        Args:
            checkpoint_path: A file from `save` or from a Trainer.
            map_location: The device. By default the first `predict` moves the model to a GPU.
            strict: Whether the saved weights must match the model's exactly.
            weights_only: As for `torch.load`.
            **overrides: Replace saved constructor arguments, such as `head=`, `score_threshold=`
                or a stage. `class_names=` reorders the classes, or renames them.

        Returns:
            The model, of the class that was saved.

        Raises:
            CheckpointError: The file is damaged or newer, or names a class that is not defined.

        Examples:
            >>> detector.save("model.ckpt")
            >>> model = type(detector).load_from_checkpoint("model.ckpt", score_threshold=0.9)
            >>> model.score_threshold
            0.9
        """
        checkpoint = read_checkpoint(
            checkpoint_path, map_location or "cpu", weights_only is not False
        )
        if not isinstance(checkpoint, dict) or "leafspot" not in checkpoint:
            raise CheckpointError(f"{checkpoint_path}: this is not a leafspot checkpoint.")
        model = configs.load_checkpoint(cls, checkpoint, strict is not False, overrides)
        if map_location is not None:  # which also cancels `allow_accelerator`
            return model.to(next(iter(checkpoint["state_dict"].values()), model).device)
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write safetensors, a config and a model card, ready to upload to the Hugging Face Hub.

        Args:
            folder: The output directory. An existing model card is kept.

        Raises:
            CheckpointError: Loading the files would give a different model.

        Examples:
            >>> classifier.save_pretrained("my-model")
        """
        verification.check_rebuildable(self)
        loader = next(c for c in type(self).__mro__ if c.__module__.startswith("leafspot.models"))
        directory = Path(folder).expanduser()
        hub.write_directory(directory, self.get_config(), self.state_dict(), loader.__name__)

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], *, revision: str | None = None, **overrides: Any
    ) -> Self:
        """Load what `save_pretrained` wrote.

        Args:
            source: A directory, or a repository on the Hub such as `"lab/tea-detector"`.
            revision: The repository's branch, tag or commit.
            **overrides: As for `load_from_checkpoint`.

        Returns:
            The model, of the class that was saved.

        Raises:
            CheckpointError: `source` holds no complete leafspot model.

        Examples:
            >>> classifier.save_pretrained("my-model")
            >>> type(classifier).from_pretrained("my-model").class_names
            ['blight', 'rust']
        """
        return configs.load_checkpoint(cls, hub.read_directory(source, revision), True, overrides)

    def _apply_class_names(self, class_names: list[str]) -> Self:
        raise CheckpointError(f"A {type(self).__name__} takes no class_names={class_names}.")

    def setup(self, stage: str) -> None:
        use_mixed_precision(self.trainer)
        self._epoch_metric = None
        configs.pin_attributes(self)
        if stage == "fit" and self.trainer.lightning_module is self:
            verification.check_rebuildable(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if verification.describe_structure(self) != self._verified_structure:
            verification.check_rebuildable(self)
        configs.add_to_checkpoint(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        configs.restore_from_checkpoint(self, checkpoint)

    def make_metric(self) -> Metric:
        """Return a new metric for one validation or test epoch."""
        raise NotImplementedError

    def update_metric(self, *columns: Any) -> None:
        """Add a batch to this epoch's metric. Each column has an entry for each sample."""
        if self._epoch_metric is None:
            metric = self.make_metric().to(self.device)
            self._epoch_metric = EpochMetric(metric, self.trainer)
        self._epoch_metric.update(*columns)

    def pop_metric(self) -> Any:
        """Return this epoch's metric. The next batch starts a new one."""
        self.update_metric([])  # a rank may have had no batch
        metric, self._epoch_metric = self._epoch_metric.metric, None  # type: ignore[union-attr]
        return metric

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Log through the outermost module, the only one that the Trainer collects from."""
        trainer = fitting.find_trainer(self)
        LightningModule.log(trainer.lightning_module if trainer else self, *args, **kwargs)

    def log_metrics(self, metrics: Mapping[str, Any], split: str, progress_bar_key: str) -> None:
        """Log `metrics`, which are already reduced over all processes, as `{split}_{key}`."""
        for key, value in metrics.items():
            is_shown = key == progress_bar_key
            self.log(f"{split}_{key}", value, prog_bar=is_shown, sync_dist=True, reduce_fx="max")


def _is_targets(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.ndim == 1
    return isinstance(item, tuple | list) and all(isinstance(target, dict) for target in item)
