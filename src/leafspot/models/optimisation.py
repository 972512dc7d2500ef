"""The default optimiser, its learning-rate schedule, and gradient clipping."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from leafspot.errors import LeafspotError
from leafspot.models.fitting import (
    find_timer,
    find_trainer,
    get_parameter_groups,
    get_time_fraction,
)
from leafspot.models.muon import MuonAdamW

_WARM_UP_STEPS = 30
_WARM_UP_FRACTION = 0.1  # of a run that is too short for those steps
_DECAY_FRACTION = 0.7
_MAX_GRADIENT_NORM = 5.0


def make_optimiser(model: Any) -> Any:
    """Return the optimiser and its schedule. Biases and normalisation have no weight decay."""
    backbone_parameters = set(model.backbone.parameters())
    groups = [
        {
            "params": [
                parameter
                for parameter in model.parameters()
                if (parameter in backbone_parameters, parameter.ndim > 1) == (is_backbone, decays)
            ],
            "lr": model.learning_rate * (model.backbone_lr_multiplier if is_backbone else 1),
            "weight_decay": model.weight_decay * decays,
        }
        for is_backbone, decays in product((False, True), (True, False))
    ]
    hidden_weights = set(model.get_hidden_weights())
    groups[0]["muon_indices"] = [
        i for i, p in enumerate(groups[0]["params"]) if p in hidden_weights
    ]
    # A fused step unscales float16 gradients itself, which is too late for clipping.
    is_scaled = getattr(getattr(find_trainer(model), "precision_plugin", None), "scaler", None)
    is_fused = model.device.type in ("cpu", "cuda") and not is_scaled
    optimiser_class = MuonAdamW if hidden_weights else torch.optim.AdamW
    optimiser = optimiser_class(groups, betas=(0.9, 0.99), fused=is_fused or None)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: compute_lr_multiplier(step, get_progress(model.trainer, step))
    )
    return [optimiser], [{"scheduler": scheduler, "interval": "step"}]


def get_progress(trainer: Trainer, step: int) -> float:
    """Return the completed fraction of the nearest of `max_epochs`, `max_steps` and `max_time`."""
    step_count = trainer.estimated_stepping_batches
    progress = step / step_count if step_count > 0 else 0.0
    if trainer.num_training_batches == math.inf and (trainer.max_epochs or 0) > 0:
        # An IterableDataset has no length, so the position within an epoch is unknown.
        progress = max(progress, (trainer.current_epoch + 0.5) / trainer.max_epochs)  # type: ignore[operator]
    if find_timer(trainer):  # clocks differ between processes, and learning rates must not
        progress = max(progress, trainer.strategy.broadcast(get_time_fraction(trainer)))
    return min(progress, 1.0)


def compute_lr_multiplier(step: int, progress: float) -> float:
    """Return a linear warm-up, a plateau, then a linear decay to zero."""
    warm_up = max((step + 1) / _WARM_UP_STEPS, progress / _WARM_UP_FRACTION)
    return min(warm_up, 1.0, (1 - progress) / _DECAY_FRACTION)


def clip_gradients(optimiser: Any, limit: float | None, algorithm: Any) -> None:
    """Clip by default. Lightning's own method refuses a fused optimiser in mixed precision."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    if limit and algorithm == "value":
        nn.utils.clip_grad_value_(parameters, limit)
    elif limit != 0:
        foreach = all(parameter.is_cpu for parameter in parameters[:1]) or None
        nn.utils.clip_grad_norm_(parameters, limit or _MAX_GRADIENT_NORM, foreach=foreach)


def rescale_optimisers(trainer: Trainer, previous: Mapping[str, float], model: Any) -> None:
    """Apply `model`'s `learning_rate` and `weight_decay` to optimisers built with `previous`."""
    group_keys = {"learning_rate": ("lr", "initial_lr"), "weight_decay": ("weight_decay",)}
    for name, keys in group_keys.items():
        value = getattr(model, name)
        if previous.get(name, value) == value:
            continue
        if previous[name] == 0:
            raise LeafspotError(f"A run that began with {name}=0 cannot resume with {value}.")
        ratio = value / previous[name]
        for group in get_parameter_groups(trainer):
            for key in group.keys() & keys:
                if not (key == "lr" and group[key] == value):  # set by lr_find
                    group[key] *= ratio
        for config in trainer.lr_scheduler_configs if name == "learning_rate" else ():
            if hasattr(scheduler := config.scheduler, "base_lrs"):
                scheduler.base_lrs = [base_lr * ratio for base_lr in scheduler.base_lrs]
