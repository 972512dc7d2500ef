"""Fixed-point iteration on a batch, with a convergence test for each element."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def iterate_until_converged(
    update: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    constants: Sequence[Tensor],
    max_iterations: int,
    has_converged: Callable[[Tensor, Tensor], Tensor],
) -> list[Tensor]:
    """Repeat `state = update(*state, *constants)`, on tensors whose first axis is the batch.

    `has_converged` compares the first tensor before and after an update. A converged element is
    removed from the batch, so its result does not depend on the other elements.
    """
    outputs = [tensor.clone() for tensor in state]
    active_indices = torch.arange(len(state[0]), device=state[0].device)
    for iteration in range(1, max_iterations + 1):
        previous, state = state[0], update(*state, *constants)
        is_done = has_converged(previous, state[0]) | (iteration == max_iterations)
        if is_done.any():
            for output, tensor in zip(outputs, state, strict=True):
                output[active_indices[is_done]] = tensor[is_done]
            if is_done.all():
                break
            active_indices = active_indices[~is_done]
            state, constants = ([t[~is_done] for t in tensors] for tensors in (state, constants))
    return outputs
