"""Small constant tensors that are created on their device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def make_constant(values: Iterable[Any], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)` without its copy, which a CUDA graph cannot capture."""
    return torch.stack([like.new_full((), value) for value in values])
