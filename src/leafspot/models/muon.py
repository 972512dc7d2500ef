"""Muon (Jordan et al., 2024) for the hidden layers that start from random weights.

A few directions dominate their gradients. Muon gives every direction the same step, and so trains
them in far fewer steps than AdamW. torch's version takes no convolutions, and needs bfloat16.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_COEFFICIENTS, _ITERATION_COUNT = (3.4445, -4.775, 2.0315), 4  # of the Newton-Schulz iteration
_UPDATE_RMS = 0.2  # that of AdamW, so that one learning rate serves both
_EPSILON = 1e-20


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except for the parameters that a group lists by index under `"muon_indices"`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        gradients: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            parameters = [group["params"][index] for index in group.get("muon_indices", ())]
            if parameters := [p for p in parameters if p.grad is not None]:
                self._update_matrices(parameters, group)
                gradients |= {parameter: parameter.grad for parameter in parameters}
        for parameter in gradients:  # AdamW skips a parameter without a gradient
            parameter.grad = None
        super().step()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

    @torch.no_grad()
    def _update_matrices(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:  # AdamW requires a step count of every saved state
                state = {"step": torch.zeros(()), "momentum": torch.zeros_like(parameter)}
                self.state[parameter] = state
        momenta, beta = [self.state[p]["momentum"] for p in parameters], group["betas"][0]
        gradients = [parameter.grad for parameter in parameters]
        torch.foreach.lerp_(momenta, gradients, 1 - beta)
        directions = [d.flatten(1) for d in torch.foreach.lerp(gradients, momenta, beta)]
        torch.foreach.mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for parameter, update in zip(parameters, orthogonalise_matrices(directions), strict=True):
            step_size = group["lr"] * _UPDATE_RMS * max(update.shape) ** 0.5
            parameter.sub_(update.reshape(parameter.shape), alpha=step_size)


def orthogonalise_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return the matrices with their singular vectors, and with singular values near 1.

    It iterates on the smaller Gram matrix of each, and on all those of one size together.
    """
    indices_by_size, results = defaultdict(list), list(matrices)
    for index, matrix in enumerate(matrices):
        indices_by_size[min(matrix.shape)].append(index)
    with torch.autocast(matrices[0].device.type, enabled=False):
        for size, indices in indices_by_size.items():
            wide_matrices = [m if len(m := matrices[index]) == size else m.T for index in indices]
            factors = _approximate_inverse_roots(torch.stack([m @ m.T for m in wide_matrices]))
            for index, factor, matrix in zip(indices, factors, wide_matrices, strict=True):
                product = factor @ matrix
                results[index] = product if len(matrices[index]) == size else product.T
    return results


def _approximate_inverse_roots(grams: Tensor) -> Tensor:
    """Return the inverse square roots of `grams` (B, N, N), damped for small eigenvalues."""
    a, b, c = _COEFFICIENTS
    norms = torch.linalg.matrix_norm(grams, keepdim=True).clamp(min=_EPSILON)
    grams, roots = grams / norms, None
    for index in range(_ITERATION_COUNT):
        factors = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factors.diagonal(0, 1, 2).add_(a)
        roots = factors if roots is None else factors @ roots
        if index + 1 < _ITERATION_COUNT:
            grams = factors @ grams @ factors
    return roots / norms.sqrt()
