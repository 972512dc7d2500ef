"""Describe a model in one JSON config, rebuild it from one, and resume it from one.

`model` is a `BaseModel` throughout. docs/architecture.md lists the config's keys.
"""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leafspot._utils.arguments import get_changed_attributes, instantiate, set_attributes
from leafspot._utils.serialisation import (
    find_class,
    get_class_path,
    is_unserialisable,
    serialise_value,
)
from leafspot._utils.text import normalise_name, validate_class_names
from leafspot.errors import CheckpointError
from leafspot.models.checkpoint.migration import FORMAT_VERSION, migrate_config
from leafspot.nn.backbones import FeatureBackbone, disable_downloads
from leafspot.nn.heads import ClassHead, HeadFactory

FITTED_STATE_KEY = "fitted_state"
# Saved even if unchanged, so that a resumed run adopts them unless it is given its own.
_RESUMED_SETTINGS = ("learning_rate", "weight_decay", "score_threshold", "unsure_below")


def make_config(model: Any) -> dict[str, Any]:
    settings = {name: vars(model)[name] for name in _RESUMED_SETTINGS if name in vars(model)}
    # The head and the stages in use are saved separately, whatever built them.
    separate_names = {*model.stage_names, model.head_path and "head"} & model._arguments.keys()
    arguments = copy.deepcopy(model._arguments) | dict.fromkeys(separate_names)
    # An entry of `hparams` that is also an attribute may be stale, so only the attribute is saved.
    hparams = {k: serialise_value(v) for k, v in model.hparams.items() if k not in vars(model)}
    initial_hparams = serialise_value(model.hparams_initial)
    backbones = [module for module in model.modules() if isinstance(module, FeatureBackbone)]
    stages = {name: getattr(model, name) for name in model.stage_names}
    return {
        "format": FORMAT_VERSION,
        "class": get_class_path(type(model)),
        "class_names": list(model.class_names),
        "arguments": arguments,
        "attributes": get_changed_attributes(model),
        "settings": serialise_value(settings),
        "hparams": {k: v for k, v in hparams.items() if v != initial_hparams.get(k)},
        "architectures": {k: v for b in backbones for k, v in b.architectures.items()},
        "head": describe_head(model.head) if model.head_path else None,
        "stages": {
            name: None if stage is None else {"external_class": type(stage).__name__}
            for name, stage in stages.items()
        }
        | {name: stage.get_config() for name, stage in model.get_stage_models().items()},
        FITTED_STATE_KEY: model.get_fitted_state(),
    }


def build_model(cls: Any, base: Any, config: Mapping[str, Any], overrides: dict[str, Any]) -> Any:
    """Return an untrained instance of `cls` or of the saved subclass. `base` is `BaseModel`."""
    config = migrate_config(config)
    model_class, arguments = _resolve_class(cls, base, config["class"]), config["arguments"]
    stages = {
        name: overrides.pop(name) if name in overrides else _build_stage(base, name, stage_config)
        for name, stage_config in config["stages"].items()
    }
    overrides |= {name: stage for name, stage in stages.items() if name in arguments}
    head = overrides.pop("head", None) if model_class.head_path else None
    if model_class.head_path and "head" in arguments:
        overrides["head"] = make_head_factory(config["head"], head)
    with disable_downloads(config["architectures"]), torch.inference_mode(False):
        remedy = "pass them to load_from_checkpoint by name."
        model = instantiate(model_class, arguments, remedy, **overrides)
        if "class_names" in vars(model) and "class_names" not in overrides:
            model.class_names = list(config["class_names"])
        is_saved_class = config["class"].endswith(f":{model_class.__qualname__}")
        if model.head_path and (head or is_saved_class):
            _restore_head(model, config["head"], head)
    for name, stage in stages.items():  # a subclass's constructor may have made its own
        setattr(model, name, stage)
    replaced_names = {*overrides} - ({"head"} if head is None or isinstance(head, type) else set())
    attributes = config["attributes"].items()
    set_attributes(model, {k: v for k, v in attributes if replaced_names.isdisjoint(k.split("."))})
    model.hparams.update({k: v for k, v in config["hparams"].items() if k not in overrides})
    state = model.get_fitted_state() | config[FITTED_STATE_KEY]
    model.set_fitted_state(state | {key: overrides[key] for key in state if key in overrides})
    return model


def _resolve_class(cls: type, base: type[object], path: str) -> Any:
    saved_class, name = find_class(path, base), path.partition(":")[2]
    if name == cls.__qualname__ or (saved_class and issubclass(cls, saved_class)):
        return cls
    if saved_class is None:
        raise CheckpointError(f"This model is a {path}. Define or import {name}, then load it.")
    if not issubclass(saved_class, cls):
        raise CheckpointError(f"This model is a {name}: use {name}.load_from_checkpoint.")
    return saved_class


def _build_stage(base: Any, name: str, config: Mapping[str, Any] | None) -> Any:
    if config and "external_class" in config:
        raise CheckpointError(
            f"The {name} was a {config['external_class']}, which a checkpoint cannot rebuild: "
            f"pass {name}=... to load it."
        )
    return base.from_config(config) if config else None


def load_checkpoint(
    cls: Any, checkpoint: dict[str, Any], strict: bool, overrides: dict[str, Any]
) -> Any:
    """Return the model in `checkpoint`, with its weights."""
    config, weights = migrate_config(checkpoint["leafspot"]), checkpoint["state_dict"]
    class_names = overrides.pop("class_names", None)
    model = cls.from_config(config, **overrides)
    # A stage that is passed in keeps its weights, unless the file has no config for it.
    for name, stage_config in config["stages"].items():
        if name in overrides and "external_class" not in (stage_config or {}):
            weights = {k: v for k, v in weights.items() if not k.startswith(f"{name}.")}
            weights |= {k: v for k, v in model.state_dict().items() if k.startswith(f"{name}.")}
    checkpoint = checkpoint | {"leafspot": model.get_config(), "state_dict": weights}
    model.on_load_checkpoint(checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"], strict=strict)
    except RuntimeError as error:
        raise CheckpointError(f"The saved weights do not fit the model. {error}") from error
    if class_names is not None:
        model = model._apply_class_names(validate_class_names(class_names))
    for prefix, submodel in iter_models(model):
        if prefix.partition(".")[0] not in overrides:
            submodel.allow_accelerator()
    return model


def iter_models(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `model` and its stages, each with its prefix in the state dict."""
    yield prefix, model
    for name, stage in model.get_stage_models().items():
        yield from iter_models(stage, f"{prefix}{name}.")


def encode_fitted_state(model: Any, **entries: Any) -> Tensor:
    """Return the state dict's entry, as JSON bytes so that safetensors can hold it."""
    state = {"class_names": model.class_names, FITTED_STATE_KEY: model.get_fitted_state()}
    encoded = bytearray(json.dumps(state | entries), "ascii")
    return torch.frombuffer(encoded, dtype=torch.uint8).clone()


def add_to_checkpoint(model: Any, checkpoint: dict[str, Any]) -> None:
    checkpoint["leafspot"] = model.get_config()
    # Lightning's copy of the arguments goes stale, and may hold what `weights_only` refuses.
    checkpoint.pop(model.CHECKPOINT_HYPER_PARAMS_KEY, None)
    for prefix, submodel in iter_models(model):
        # A callback that averages weights has inserted the fitted state of its own copy.
        if prefix + FITTED_STATE_KEY in checkpoint["state_dict"]:
            checkpoint["state_dict"][prefix + FITTED_STATE_KEY] = encode_fitted_state(submodel)
    checkpoint["history"] = list(model.history)


def restore_from_checkpoint(model: Any, checkpoint: dict[str, Any]) -> None:
    _restore_config(model, migrate_config(checkpoint["leafspot"]))
    checkpoint["state_dict"] = copy.copy(checkpoint["state_dict"])
    for prefix, _ in iter_models(model):  # the config has the same, with the caller's overrides
        checkpoint["state_dict"].pop(prefix + FITTED_STATE_KEY, None)
    if model.history == []:  # otherwise the best epoch's would truncate it
        model.history.extend(checkpoint.get("history", []))


def pin_attributes(model: Any) -> None:
    """Record which attributes the user has set, also through an argument of another name."""
    for _, submodel in iter_models(model):
        provided_names = submodel._provided_arguments
        values = [value for name, value in submodel._arguments.items() if name in provided_names]
        aliases = [k for k, v in vars(submodel).items() if isinstance(v, float) and v in values]
        submodel._pinned_attributes = {*provided_names, *aliases, *get_changed_attributes(submodel)}


def _restore_config(model: Any, config: Mapping[str, Any]) -> None:
    """Apply the fitted state, and the settings that are not pinned."""
    saved_names = config["class_names"]
    if list(map(normalise_name, saved_names)) != list(map(normalise_name, model.class_names)):
        raise CheckpointError(
            f"The checkpoint has the class_names {saved_names}, not {model.class_names}. "
            "Use load_from_checkpoint, then with_classes."
        )
    # A list that has grown during `fit` is a log, which the best epoch must not truncate.
    log_names = [k for k, v in get_changed_attributes(model).items() if isinstance(v, list | dict)]
    pinned_names = {*model._pinned_attributes, *log_names}
    attributes = config["settings"] | config["attributes"]
    set_attributes(model, {k: v for k, v in attributes.items() if k not in pinned_names})
    model.set_fitted_state(model.get_fitted_state() | config[FITTED_STATE_KEY])
    model._optimiser_settings = config["settings"]  # with which the optimiser's state was saved
    for name, stage in model.get_stage_models().items():
        if "format" in (stage_config := config["stages"].get(name) or {}):
            _restore_config(stage, stage_config)


def describe_head(head: ClassHead) -> dict[str, Any]:
    return {"class": get_class_path(type(head)), "arguments": copy.deepcopy(head._arguments)}


def _restore_head(
    model: Any, config: Mapping[str, Any], override: Callable[..., Any] | None
) -> None:
    """Replace the constructor's head, if another was assigned before saving or is provided."""
    head = model.head
    is_saved_head = type(head).__qualname__ == config["class"].partition(":")[2] and all(
        is_unserialisable(value) or head._arguments.get(name) == value
        for name, value in config["arguments"].items()
    )
    if not is_saved_head or override not in (None, type(head)):
        model.head = make_head_factory(config, override)(head.in_features, len(model.class_names))


def make_head_factory(config: Mapping[str, Any], override: Any) -> HeadFactory:
    """Return the saved head's factory. An `override` of the same name gets the saved arguments."""
    name = config["class"].partition(":")[2]
    if override is not None and getattr(override, "__qualname__", None) != name:
        return override
    head_class = override or find_class(config["class"], ClassHead)
    if head_class is None:
        raise CheckpointError(
            f"The model's head is {config['class']}. Define or import {name} before loading, "
            f"or pass head={name}."
        )
    return partial(_build_head, head_class, config["arguments"])


def _build_head(head_class: Any, saved_arguments: Mapping[str, Any], *sizes: int) -> ClassHead:
    """`sizes` replace the first two arguments, whatever their names are."""
    arguments = dict(saved_arguments)
    if next(iter(arguments)) == "*":
        arguments["*"] = [*sizes, *arguments["*"][2:]]
    else:
        arguments.update(zip(list(arguments), sizes, strict=False))
    return instantiate(head_class, arguments, "pass head=functools.partial(...) to load it.")
