"""Record a module's constructor arguments and later attribute changes, and rebuild it from them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from torch import nn
from torchmetrics import Metric

from leafspot._utils.serialisation import (
    deserialise_value,
    is_json,
    is_unserialisable,
    serialise_value,
)
from leafspot.errors import CheckpointError


class InitArgumentsMixin(nn.Module):
    """Applies `record_init_arguments` to every subclass."""

    _arguments: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        record_init_arguments(cls)


def record_init_arguments(cls: Any) -> None:
    """Make `cls` record its outermost constructor call, so that a subclass needs no saving code.

    An instance gets `_arguments` (serialised, with defaults), `_provided_arguments` (the names
    that the caller passed) and `_initial_attributes` (less those in `_excluded_attributes`).
    """
    if "__init__" in vars(cls) or not hasattr(cls.__init__, "is_recorded"):
        cls.__init__ = _wrap_constructor(cls.__init__)


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(constructor)

    @wraps(constructor)
    def record_call(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if "_arguments" in vars(self):  # called by a subclass's constructor
            return constructor(self, *args, **kwargs)
        bound = signature.bind_partial(self, *args, **kwargs)
        provided_names = {*bound.arguments, *kwargs}
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(serialise_value(bound.arguments).items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                arguments.update(value)
            elif name in provided_names or not is_unserialisable(value):
                arguments["*" if kind is inspect.Parameter.VAR_POSITIONAL else name] = value
        vars(self).update(_arguments=arguments, _provided_arguments=provided_names)
        constructor(self, *args, **kwargs)
        self._initial_attributes = dict(_iter_attributes(self))

    record_call.is_recorded = True  # type: ignore[attr-defined]
    return record_call


def get_changed_attributes(module: Any) -> dict[str, Any]:
    """Return the public JSON-valued attributes set since construction, by dotted path."""
    initial = module._initial_attributes
    return {path: v for path, v in _iter_attributes(module) if initial.get(path, ...) != v}


def set_attributes(module: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Apply the result of `get_changed_attributes` to the submodules that exist."""
    submodules = dict(module.named_modules(remove_duplicate=False))
    for path, value in attributes.items():
        parent_path, _, name = path.rpartition(".")
        parent = submodules.get(parent_path)
        if parent is not None and name[0] != "_" and vars(parent).get(name, ...) != value:
            setattr(parent, name, value)


def _iter_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    excluded = {"training", *getattr(module, "_excluded_attributes", ())}
    for name, value in vars(module).items():
        if name[0] != "_" and name not in excluded and is_json(value):
            yield name, serialise_value(value)
    for name, child in module.named_children():
        if name not in excluded and not isinstance(child, Metric):
            is_recorded = "_arguments" in vars(child)  # then its arguments rebuild the rest
            items = (
                get_changed_attributes(child).items() if is_recorded else _iter_attributes(child)
            )
            yield from ((f"{name}.{path}", value) for path, value in items)


def instantiate[T](cls: type[T], saved: Mapping[str, Any], remedy: str, /, **overrides: Any) -> T:
    """Call the constructor of `cls` with its `saved` arguments. `remedy` ends an error message."""
    saved = {name: value for name, value in saved.items() if name not in overrides}
    if missing_names := [name for name, value in saved.items() if is_unserialisable(value)]:
        raise CheckpointError(
            f"{cls.__name__} was built with {', '.join(missing_names)}, "
            f"which a checkpoint cannot hold: {remedy}"
        )
    kwargs = deserialise_value(saved) | overrides
    variadic = kwargs.pop("*", [])
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:] if variadic else []
    positional = [kwargs.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return cls(*positional, *variadic, **kwargs)
