"""Queries of a Trainer's state, and corrections that a model applies to any Trainer."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, Timer

from leafspot.errors import LeafspotError

MIN_VALIDATION_PHOTOS = 10  # a metric of fewer is mostly noise
_MIN_STRICT_SECONDS = 15  # late imports alone can use up a shorter max_time


def find_trainer(module: LightningModule) -> Trainer | None:
    try:
        return module.trainer
    except RuntimeError:
        return None


def find_timer(trainer: Trainer) -> Timer | None:
    """Return the callback that enforces `max_time`."""
    timers = (callback for callback in trainer.callbacks if isinstance(callback, Timer))  # type: ignore[attr-defined]
    return next((timer for timer in timers if timer.time_remaining() is not None), None)


def get_time_fraction(trainer: Trainer) -> float:
    """Return the fraction of `max_time` that has elapsed in this process; 0 without a limit."""
    if (timer := find_timer(trainer)) is None:
        return 0.0
    elapsed = timer.time_elapsed()
    return elapsed / max(elapsed + (timer.time_remaining() or 0), 1e-9)


def is_finding_learning_rate(trainer: Trainer) -> bool:
    """`Tuner.lr_find` raises the rate until training diverges, and then restores the weights."""
    modules = {type(callback).__module__ for callback in trainer.callbacks}  # type: ignore[attr-defined]
    return "lightning.pytorch.tuner.lr_finder" in modules


def reject_stochastic_weight_averaging(trainer: Trainer) -> None:
    if any(isinstance(c, StochasticWeightAveraging) for c in trainer.callbacks):  # type: ignore[attr-defined]
        raise LeafspotError(
            "StochasticWeightAveraging resets the batch-norm statistics, and its average is never "
            "validated or saved. Use lightning.pytorch.callbacks.WeightAveraging instead."
        )


def get_parameter_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimiser in trainer.optimizers for group in optimiser.param_groups]


def has_fitted_another_model(trainer: Trainer) -> bool:
    """Valid in `setup`, when the Trainer still holds the previous run's optimisers."""
    parameters = {p for group in get_parameter_groups(trainer) for p in group["params"]}
    return trainer.global_step > 0 and not parameters <= set(trainer.lightning_module.parameters())


def reject_reused_trainer(trainer: Trainer, is_reused: bool) -> None:
    """Valid from `on_fit_start`, when `trainer.ckpt_path` is set."""
    if is_reused and not trainer.ckpt_path:
        raise LeafspotError(
            "This Trainer has fitted another model, and would continue from that run's last "
            "step and best weights. Call make_trainer again for each model."
        )


def add_preparation_time(trainer: Trainer, seconds: float) -> None:
    """Count the `seconds` before the first batch against `max_time`, as Lightning does not."""
    if timer := find_timer(trainer):
        remaining = timer.time_remaining() or 0
        if seconds >= remaining > _MIN_STRICT_SECONDS:
            raise LeafspotError(
                f"max_time leaves no time to train: {remaining:.0f} s remain, and preparing the "
                f"data took {seconds:.0f} s."
            )
        if remaining <= _MIN_STRICT_SECONDS:
            seconds = min(seconds, max(remaining, 0) / 2)
        timer.load_state_dict({"time_elapsed": {"train": timer.time_elapsed() + seconds}})


def validate_after_final_step(trainer: Trainer, batch_index: int) -> None:
    """Lightning validates at intervals, and would never consider the final weights."""
    is_last_batch = trainer.is_last_batch or batch_index + 1 == trainer.num_training_batches
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    if (is_last_batch and is_last_epoch) or trainer.global_step == trainer.max_steps:
        trainer.should_stop = True
    if trainer.should_stop and trainer.check_val_every_n_epoch:
        trainer.check_val_every_n_epoch = 1
