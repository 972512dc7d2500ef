"""Constructor arguments and classes as JSON values."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from leafspot.errors import CheckpointError

_UNSERIALISABLE_KEY = "__unsaved__"
_JSON_SCALARS = (type(None), bool, int, float, str)
# A file may name only such classes: constructing one runs no command and writes no file.
_SERIALISABLE_BASES = (nn.Module, torch.optim.Optimizer)


def is_json(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_json, value))
    if type(value) is dict:
        return all(isinstance(key, str) and is_json(item) for key, item in value.items())
    return type(value) in _JSON_SCALARS or isinstance(value, np.generic)


def serialise_value(value: Any) -> Any:
    """Return `value` in JSON's types, with a marker in place of whatever has no such form."""
    if isinstance(value, np.generic | np.ndarray):
        return serialise_value(value.tolist())
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return {"__tensor__": value.tolist()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [serialise_value(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {str(key): serialise_value(item) for key, item in value.items()}
    if isinstance(value, type) and issubclass(value, _SERIALISABLE_BASES):
        return {"__class__": get_class_path(value)}
    if isinstance(value, partial):
        return {"__partial__": serialise_value([value.func, value.args, value.keywords])}
    return {_UNSERIALISABLE_KEY: type(value).__name__}


def is_unserialisable(serialised: Any) -> bool:
    """Return whether a result of `serialise_value` holds a marker."""
    if isinstance(serialised, dict):
        return _UNSERIALISABLE_KEY in serialised or is_unserialisable(list(serialised.values()))
    return isinstance(serialised, list) and any(map(is_unserialisable, serialised))


def deserialise_value(value: Any) -> Any:
    match value:
        case {"__tensor__": values}:
            return torch.tensor(values)
        case {"__class__": path}:
            if cls := next(filter(None, (find_class(path, b) for b in _SERIALISABLE_BASES)), None):
                return cls
            raise CheckpointError(f"An argument is the class {path}. Define or import it first.")
        case {"__partial__": [function, args, kwargs]}:
            function, args, kwargs = deserialise_value([function, args, kwargs])
            return partial(function, *args, **kwargs)
        case dict():
            return {key: deserialise_value(item) for key, item in value.items()}
    return list(map(deserialise_value, value)) if isinstance(value, list) else value


def get_class_path(cls: type) -> str:
    """Return `module:name`. The module of a built-in class is `leafspot`, so that it may move."""
    module = "leafspot" if cls.__module__.startswith("leafspot.") else cls.__module__
    # A spawned process imports the main module under another name.
    return f"{module.replace('__mp_main__', '__main__')}:{cls.__qualname__}"


def find_class[T](path: str, base: type[T]) -> type[T] | None:
    """Return a subclass of `base` that is built in or already defined: a file imports nothing.

    A class that has moved, say from a notebook to a module, is found if its name is unique.
    """
    module, _, name = path.partition(":")
    if module.partition(".")[0] == "leafspot":  # format 1 names the class's file
        path = f"leafspot:{name}"
        if not hasattr(sys.modules["leafspot"], name):  # which imports a public class
            importlib.import_module("leafspot.recipes")
    current = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(current, type) and issubclass(current, base):
        return current
    matches = {get_class_path(c): c for c in _iter_subclasses(base) if c.__qualname__ == name}
    return matches.get(path) or (matches.popitem()[1] if len(matches) == 1 else None)


def _iter_subclasses[T](cls: type[T]) -> Iterator[type[T]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _iter_subclasses(subclass)
