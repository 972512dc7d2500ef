"""The base of metrics that are computed from all samples at once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torchmetrics import Metric


class SampleMetric(Metric):
    """Accumulates each sample's values in one flat float64 state on the CPU.

    A single state is gathered in one collective call, whatever number of samples each rank has.
    """

    full_state_update = False
    is_differentiable = False
    sample_values: list[Tensor] | Tensor  # one tensor while it is synchronised

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _all_gather_on_cpu} | kwargs)
        self.add_state("sample_values", [], dist_reduce_fx="cat")

    def _append_values(self, values: Any) -> None:
        flat_values = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().flatten()
        self.sample_values.append(flat_values)  # type: ignore[union-attr]

    def _get_values(self) -> np.ndarray:
        state = self.sample_values
        chunks = [state] if isinstance(state, Tensor) else state
        return np.concatenate([np.zeros(0), *(chunk.cpu().numpy() for chunk in chunks)])

    def _convert_to_tensors(self, metrics: dict[str, float]) -> dict[str, Tensor]:
        return {name: torch.tensor(float(v), device=self.device) for name, v in metrics.items()}


def _all_gather_on_cpu(tensor: Tensor, group: Any = None) -> list[Any]:
    """Gather `tensor` from all ranks. Unlike torchmetrics' default, their dtypes may differ."""
    tensors: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(tensors, tensor.cpu(), group)
    return tensors
