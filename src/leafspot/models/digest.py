"""A cache key for a model."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from torch import nn

from leafspot.models.base import BaseModel


def compute_digest(modules: Sequence[Any], settings: object) -> str:
    """Return a hash of the modules' classes, weights and configs, and of `settings`."""
    digest = hashlib.sha256(repr((modules, settings)).encode())
    for module in modules:
        if isinstance(module, BaseModel):
            stages = [getattr(module, name) for name in module.stage_names]
            config = module.get_config()
            # An attribute that no constructor set may be a counter, which predicting changes.
            config["attributes"] = {
                path: value
                for path, value in config["attributes"].items()
                if "." in path or path in vars(module)["_initial_attributes"]
            }
            digest.update((json.dumps(config) + repr(stages)).encode())
        if isinstance(module, nn.Module):
            for tensor in (*module.parameters(), *module.buffers()):
                digest.update(tensor.detach().float().cpu().contiguous().numpy())
    return digest.hexdigest()
