"""The level-set scheme of Chan and Vese (IEEE TIP 2001) on grey values, with a grid step of 1.

Shapes: `grey` and the level-set function `phi` are (B, H, W). `phi` is positive inside.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from leafspot.ops.chan_vese.convergence import iterate_until_converged
from leafspot.ops.crops import resize_map

_MAX_SINGLE_SCALE_SIZE = 192  # a larger image is initialised from the solution at a coarser scale
_DOWNSCALE_FACTOR = 4
_TOLERANCE = 1e-3  # the fraction of pixels that may still be heading for a change of sign


def evolve_level_set(
    grey: Tensor, mu: float, nu: float, time_step: float, iterations: int
) -> Tensor:
    """Return the bool inside, evolved from a centred circle of a third of the diagonal in radius.

    `mu` weighs length and `nu` area, against squared differences of `grey`. The evolution stops
    early once the rest of `iterations` would not change the result.
    """
    height, width = grey.shape[1:]
    if min(height, width) > _MAX_SINGLE_SCALE_SIZE:
        coarse = avg_pool2d(grey, _DOWNSCALE_FACTOR, ceil_mode=True)
        inside = evolve_level_set(coarse, mu / _DOWNSCALE_FACTOR, nu, time_step, iterations)
        phi = resize_map(inside.float() * 2 - 1, (height, width))
    else:
        y, x = (torch.arange(n, device=grey.device) - (n - 1) / 2 for n in (height, width))
        phi = (1 - y[:, None].hypot(x) / (math.hypot(height, width) / 3)).expand_as(grey)

    def has_converged(previous: Tensor, current: Tensor) -> Tensor:
        # The regularised Dirac is 1 / (1 + phi^2), so phi + phi^3 / 3 is linear in time.
        start, end = (p.addcmul(p, p.square(), value=1 / 3) for p in (previous, current))
        will_change_sign = start.lerp(end, iterations).mul_(previous) < 0
        return will_change_sign.count_nonzero((1, 2)) <= _TOLERANCE * height * width

    update = partial(_update_level_set, mu=mu, nu=nu, time_step=time_step)
    return iterate_until_converged(update, [phi], [grey], iterations, has_converged)[0] > 0


def _update_level_set(
    phi: Tensor, grey: Tensor, mu: float, nu: float, time_step: float
) -> list[Tensor]:
    """Apply the paper's semi-implicit update, which is stable at any time step."""
    heaviside = phi.sign().clamp_(min=0)
    area, inside_sum = (t.sum((1, 2), keepdim=True) for t in (heaviside, heaviside * grey))
    c1 = inside_sum / area.clamp(min=1)  # the mean inside, and `c2` the mean outside
    c2 = (grey.sum((1, 2), keepdim=True) - inside_sum) / (grey[0].numel() - area).clamp(min=1)
    force = (grey - (c1 + c2) / 2).mul_(2 * (c1 - c2)).sub_(nu)  # (u - c2)^2 - (u - c1)^2 - nu

    padded = pad(phi, (1, 1, 1, 1), mode="replicate")
    coefficient_sum = torch.zeros_like(phi)
    for forward_difference, central_difference, axis in (
        (padded.diff(dim=2)[:, 1:-1], padded[:, 2:, :-1] - padded[:, :-2, :-1], 2),
        (padded.diff(dim=1)[:, :, 1:-1], padded[:, :-1, 2:] - padded[:, :-1, :-2], 1),
    ):
        coefficient = central_difference.square_().mul_(0.25)  # becomes 1 / |grad phi|
        coefficient.addcmul_(forward_difference, forward_difference).add_(1e-8).rsqrt_()
        force.add_((coefficient * forward_difference).diff(dim=axis), alpha=mu)  # curvature
        coefficient_sum.add_(coefficient.narrow(axis, 0, phi.shape[axis]))
        coefficient_sum.add_(coefficient.narrow(axis, 1, phi.shape[axis]))
    denominator = coefficient_sum.mul_(mu).addcmul_(phi, phi, value=math.pi / time_step)
    return [phi.addcdiv(force, denominator.add_(math.pi / time_step))]
