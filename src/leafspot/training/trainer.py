"""A Lightning Trainer with the settings that users would otherwise have to find."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import Precision

from leafspot._utils.precision import get_fastest_precision
from leafspot.training.callbacks import BestWeights, LastWeights
from leafspot.training.progress import make_progress_bar

_DEFAULT_EPOCHS = 30
_IRRELEVANT_LOGS = ("Tip: For seamless", "TPU available", "to estimate number of stepping batches")
_IRRELEVANT_WARNINGS = (
    r"Found \d+ module\(s\) in eval mode",  # frozen modules
    r"Total length of `list` across ranks is zero",  # a dataset without a validation split
    r".*does not have many workers",  # on a CPU they would take cores from the model
    r".*isinstance\(treespec, LeafSpec\)",  # a deprecation within Lightning
)


@contextmanager
def _suppress_irrelevant_messages() -> Iterator[None]:
    def is_relevant(record: logging.LogRecord) -> bool:
        return not any(text in record.getMessage() for text in _IRRELEVANT_LOGS)

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(is_relevant)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "|".join(_IRRELEVANT_WARNINGS))
            yield
    finally:
        logger.removeFilter(is_relevant)


class Trainer(lightning.Trainer):
    """Lightning's Trainer, less the messages that do not apply to this library's models."""

    fit = _suppress_irrelevant_messages()(lightning.Trainer.fit)
    validate = _suppress_irrelevant_messages()(lightning.Trainer.validate)
    test = _suppress_irrelevant_messages()(lightning.Trainer.test)
    predict = _suppress_irrelevant_messages()(lightning.Trainer.predict)


class _NativePrecision(Callback):
    """Queries the GPU for bfloat16 only in the training process: a fork after CUDA starts fails."""

    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        if get_fastest_precision("cuda") == "32-true":
            trainer.strategy.precision_plugin = Precision()


def make_trainer(**trainer_arguments: Any) -> lightning.Trainer:
    """Return a `lightning.Trainer` with defaults that suit this library's models.

    It runs for 30 epochs on one device in the fastest safe precision, shows a progress bar, logs
    to CSV, and keeps `best.ckpt` and `last.ckpt`. `fit` ends with the best weights.

    Args:
        **trainer_arguments: Any of `lightning.Trainer`'s, which override those defaults.

    Returns:
        A Trainer for one model.

    Raises:
        TypeError: `max_time` is a bare number, whose unit would be ambiguous.

    Examples:
        >>> trainer = leafspot.make_trainer(max_steps=1, enable_progress_bar=False)
        >>> trainer.fit(classifier, data.crops())
        >>> trainer.global_step
        1
    """
    arguments: dict[str, Any] = {
        "devices": 1,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "log_every_n_steps": 1,
        **trainer_arguments,
    }
    if isinstance(max_time := arguments.get("max_time"), int | float):
        raise TypeError(f'max_time needs a unit, as in {{"minutes": 10}}, not {max_time}.')
    if not (max_time or arguments.get("max_steps")):
        arguments.setdefault("max_epochs", _DEFAULT_EPOCHS)
    if arguments.get("accelerator", "auto") == "auto":  # Apple's GPUs corrupt some gradients
        arguments["accelerator"] = "cuda" if CUDAAccelerator.is_available() else "cpu"
    arguments.setdefault("logger", CSVLogger(arguments.get("default_root_dir") or "."))

    callbacks = arguments.get("callbacks") or []
    callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    if "precision" not in arguments:
        if arguments["accelerator"] in ("cuda", "gpu") and CUDAAccelerator.is_available():
            arguments["precision"] = "bf16-mixed"
            callbacks.append(_NativePrecision())
        else:
            arguments["precision"] = get_fastest_precision(str(arguments["accelerator"]))
    if arguments.get("enable_checkpointing", True):
        callbacks += [BestWeights(), LastWeights()]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if arguments.get("enable_progress_bar", True) and not has_progress_bar:
        callbacks.append(make_progress_bar())
    arguments["callbacks"] = callbacks
    with _suppress_irrelevant_messages():
        return Trainer(**arguments)
