"""The check that a model, rebuilt from what it saves, is the same model."""

import copy
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torchmetrics import Metric, MetricCollection

from leafspot._utils.serialisation import get_class_path, is_json
from leafspot.errors import CheckpointError
from leafspot.models.checkpoint.config import iter_models
from leafspot.nn.statistics import BatchNorm

_REMEDY = (
    "Pass the module to the constructor, or make the change in the __init__ of a subclass whose "
    "arguments are numbers, text, tensors, module classes, or lists and dicts of them."
)


def describe_structure(model: nn.Module) -> dict[str, str]:
    """Return the class of each submodule by its path."""
    return {
        # SyncBatchNorm is converted in and out by the Trainer, and lazy modules change class.
        path: "BatchNorm"
        if isinstance(module, BatchNorm)
        else get_class_path(getattr(module, "cls_to_become", None) or type(module))
        for path, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, Metric | MetricCollection)
    }


def check_rebuildable(model: Any) -> None:
    """Raise `CheckpointError` unless loading would give `model`'s layers and outputs."""
    for _, submodel in iter_models(model):
        try:
            with isolate_rng(include_cuda=model.device.type == "cuda"):
                _compare_with_rebuilt(submodel)
        except Exception as error:  # a subclass's constructor may raise anything
            raise CheckpointError(
                f"This {type(submodel).__name__} could not be loaded again once saved: "
                f"{str(error).rstrip('.')}. {_REMEDY}"
            ) from error
    model._verified_structure = describe_structure(model)


def _compare_with_rebuilt(model: Any) -> None:
    config = json.loads(json.dumps(model.get_config()))
    overrides = {name: getattr(model, name) for name in model.stage_names}
    if model.head_path:
        overrides["head"] = type(model.head)  # a notebook may have redefined it since
    rebuilt = type(model).from_config(config, **overrides)

    for name in config["arguments"].keys() & config["attributes"].keys():
        if name not in model._initial_attributes and not hasattr(type(model), name):
            raise ValueError(f"setting {name} after construction has no effect")
    for state in map(vars, model.modules()):
        for name in state.get("_arguments", {}).keys() & state.get("_initial_attributes", {}):
            if not is_json(state.get(name)):
                raise ValueError(f"{name} is a {type(state[name]).__name__}, not a JSON value")
    actual, expected = describe_structure(rebuilt), describe_structure(model)
    for path in expected | actual:
        if actual.get(path) != expected.get(path):
            if "OptimizedModule" in expected.get(path, ""):
                raise ValueError(
                    f"{path} is wrapped by torch.compile; call {path}.compile() instead"
                )
            raise ValueError(
                f"{path} is {expected.get(path, 'absent')}, "
                f"but would be {actual.get(path, 'absent')} after loading"
            )
    if model.stage_names:  # the stages are shared, and checked separately
        return
    try:  # on a copy, as a subclass may count or record its inputs
        expected_outputs = _run_probe(_forbid_modifying_hooks(copy.deepcopy(model), rebuilt))
    except RuntimeError, AssertionError, TypeError:  # it cannot be copied, or needs larger images
        expected_outputs = None
    # Shared tensors have the same layout and type, so that rounding is the same too.
    rebuilt.to(model.device).load_state_dict(model.state_dict(), assign=True)
    if expected_outputs is not None:
        message = "a hook, function or tensor that is not saved changes its outputs"
        torch.testing.assert_close(
            _run_probe(rebuilt), expected_outputs, atol=1e-4, rtol=1e-4, equal_nan=True, msg=message
        )


def _forbid_modifying_hooks(model: nn.Module, rebuilt: nn.Module) -> nn.Module:
    """A hook that only observes may be lost. One that returns a value may not, even the same."""

    def call_hook(path: str, hook: Callable[..., Any], *args: Any) -> None:
        if hook(*args) is not None:
            raise ValueError(f"a hook on {path} replaces a value, and hooks are not saved")

    rebuilt_modules = dict(rebuilt.named_modules())
    for path, module in model.named_modules():
        for name in ("_forward_hooks", "_forward_pre_hooks") if path in rebuilt_modules else ():
            hooks = getattr(module, name)
            for key in list(hooks)[len(getattr(rebuilt_modules[path], name)) :]:
                hooks[key] = partial(call_hook, path, hooks[key])
    return model


def _run_probe(model: Any) -> Any:
    with (
        isolate_rng(include_cuda=model.device.type == "cuda"),
        torch.compiler.set_stance("force_eager"),
        model.inference_mode("32-true"),
    ):
        return model.compute_probe_outputs()


def make_probe_image(height: int, width: int) -> torch.Tensor:
    """Return a fixed uint8 (3, height, width) image of noise."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)
