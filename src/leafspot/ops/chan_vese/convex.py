"""Convex Chan-Vese, with Gaussian mixtures as region models and an edge-weighted length term.

Chan, Esedoglu and Nikolova (2006) relax the indicator of the inside to a membership function in
[0, 1]. For fixed region models the energy then has no local minima. It is minimised from coarse to
fine by the primal-dual method of Chambolle and Pock (2011), alternating with EM on the mixtures.
`refine_contour` takes the solution from the finest grid to the resolution of the image.

Shapes, for B square images of N = n * n pixels with F features:
    membership, prior, edge_weights: (B, n, n).
    dual: (B, 2, n, n), the dual variable of the total variation.
    statistics: (B, T, N), the T = (F + 1)^2 pairwise products of a pixel's features and 1. Both the
        moments and the log density of a Gaussian are linear in them.
    mixtures: (B, 2, K, T), the natural parameters of the K components of each of the two phases.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, one_hot, pad

from leafspot.images.conversion import fit_size, get_image_size
from leafspot.ops.chan_vese.convergence import iterate_until_converged
from leafspot.ops.crops import resize_image, resize_map

_COMPONENT_COUNT = 3
_MAX_LOG_RATIO = 2.0  # of one pixel, so that a lesion does not outweigh the leaf around it
_EDGE_SCALE = 2.0  # a multiple of the mean squared gradient
_MIN_EDGE_WEIGHT = 0.05
_PRIMAL_STEP_SIZE = 0.35
_PRIMAL_DUAL_STEP_COUNT = 30
_TOLERANCE = 2e-3  # of the mean absolute change in membership
_MAX_REFINEMENT_SIZE = 768  # in pixels, along the longer side
_DISCRIMINANT_WEIGHT = 0.4  # relative to the membership function


class PyramidLevel(NamedTuple):
    """The solver's settings at one resolution."""

    grid_size: int
    length_weight: float
    max_iterations: int


def segment_two_phase(
    features: Tensor,
    min_variances: Tensor,
    seeds: Tensor,
    prior: Tensor,
    levels: Sequence[PyramidLevel],
) -> Tensor:
    """Return the membership function of the inside, on the grid of the last level.

    Args:
        features: (B, F, H, W), at least as fine as the last level. The first three are colour.
        min_variances: (F,), added to the variance of each feature in each component.
        seeds: (B, 2, H, W), each pixel's weight in the initial fit of the inside and the outside.
        prior: (B, H, W), the prior log odds of being inside.
        levels: From coarse to fine.
    """
    state: list[Tensor] = []
    for grid_size, length_weight, max_iterations in levels:
        grid = adaptive_avg_pool2d(features, grid_size)
        homogeneous = pad(grid.flatten(2), (0, 0, 1, 0), value=1)
        statistics = (homogeneous[:, :, None] * homogeneous[:, None]).flatten(1, 2)
        edge_weights = length_weight * _compute_edge_weights(grid[:, :3])
        if state:
            state[:2] = (resize_map(variable, grid.shape[2:]) for variable in state[:2])
        else:
            weights = adaptive_avg_pool2d(seeds, grid_size)
            mixtures = _initialise_mixtures(statistics, weights.flatten(2), min_variances)
            state = [weights[:, 0] / (weights.sum(1) + 1e-6), torch.zeros_like(weights), mixtures]
        state = iterate_until_converged(
            partial(_update_state, min_variances=min_variances, length_weight=length_weight),
            state,
            [statistics, adaptive_avg_pool2d(prior, grid_size), edge_weights],
            max_iterations,
            lambda previous, current: (current - previous).abs().mean((1, 2)) < _TOLERANCE,
        )
    return state[0]


def refine_contour(membership: Tensor, rgb: Tensor, image: Tensor) -> Tensor:
    """Return the bool (H, W) interior of a contour, refined by a local linear colour discriminant.

    `membership` (n, n) and `rgb` (3, n, n) are on one grid, which spans the (3, H, W) `image`.
    """
    phases = torch.stack([membership, 1 - membership])[:, None] ** 3
    sums = avg_pool2d(phases * pad(rgb, (0, 0, 0, 0, 0, 1), value=1), 2)
    sums = apply_box_blur(apply_box_blur(sums))
    inside_mean, outside_mean = (sums[:, :3] + 1e-4 * avg_pool2d(rgb, 2)) / (sums[:, 3:] + 1e-4)
    normal = (inside_mean - outside_mean) / ((inside_mean - outside_mean).square().sum(0) + 0.01)
    offset = -(normal * (inside_mean + outside_mean) / 2).sum(0, keepdim=True)

    shape = fit_size(get_image_size(image), _MAX_REFINEMENT_SIZE, enlarge=False)[::-1]
    plane = resize_map(torch.cat([normal, offset]), shape)
    discriminant = (plane[:3] * resize_image(image, shape)).sum(0).add_(plane[3]).clamp_(-0.5, 0.5)
    phi = resize_map(apply_box_blur(membership[None])[0] - 0.5, shape)
    return resize_map(phi.add_(discriminant, alpha=_DISCRIMINANT_WEIGHT), image.shape[1:]) > 0


def apply_box_blur(maps: Tensor) -> Tensor:
    """Return the 3 x 3 mean. Pooling with a stride of 1 is several times slower on a CPU."""
    padded = pad(maps, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def compute_squared_gradient(maps: Tensor) -> Tensor:
    """Return the (B, H, W) squared gradient norm of (B, C, H, W) maps, by forward differences."""
    origin = maps[..., :-1, :-1]
    squares = (maps[..., :-1, 1:] - origin).square() + (maps[..., 1:, :-1] - origin).square()
    return pad(squares.sum(1), (0, 1, 0, 1), mode="replicate")


def _compute_edge_weights(colours: Tensor) -> Tensor:
    """Return the edge-stopping function: 1 in flat regions, and lowest on strong edges."""
    gradient = compute_squared_gradient(colours)
    contrast = gradient / (_EDGE_SCALE * gradient.mean((1, 2), keepdim=True) + 1e-5)
    return _MIN_EDGE_WEIGHT + (1 - _MIN_EDGE_WEIGHT) * torch.exp(-contrast)


def _update_state(
    membership: Tensor,
    dual: Tensor,
    mixtures: Tensor,
    statistics: Tensor,
    prior: Tensor,
    edge_weights: Tensor,
    min_variances: Tensor,
    length_weight: float,
) -> list[Tensor]:
    """Update the membership function for fixed mixtures, then the mixtures by one EM step."""
    log_densities = _compute_log_densities(mixtures, statistics)
    inside_likelihood, outside_likelihood = log_densities.logsumexp(2).unbind(1)
    log_ratio = _MAX_LOG_RATIO * ((inside_likelihood - outside_likelihood) / _MAX_LOG_RATIO).tanh()
    data_term = (log_ratio.view_as(membership) + prior) / length_weight
    membership, dual = _run_primal_dual(membership, dual, data_term, edge_weights / length_weight)
    phases = torch.stack([membership, 1 - membership], 1).flatten(2)
    mixtures = _fit_mixtures(statistics, log_densities.softmax(2), phases, min_variances)
    return [membership, dual, mixtures]


def _run_primal_dual(
    membership: Tensor, dual: Tensor, data_term: Tensor, edge_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Descend on the sum of `edge_weights * |grad membership| - data_term * membership`."""
    dual, extrapolated = dual.clone(), membership.clone()
    dual_x, dual_y = dual.unbind(1)
    force = torch.empty_like(membership)  # the divergence of `dual`, plus `data_term`
    # The views are made once: on grids this small, making them costs as much as the arithmetic.
    axis_views = [
        (dual_x[:, :, :-1], extrapolated[:, :, 1:], extrapolated[:, :, :-1], force[:, :, 1:]),
        (dual_y[:, :-1], extrapolated[:, 1:], extrapolated[:, :-1], force[:, 1:]),
    ]
    for _ in range(_PRIMAL_DUAL_STEP_COUNT):
        for component, following, preceding, _ in axis_views:
            component.add_(following - preceding, alpha=1 / (8 * _PRIMAL_STEP_SIZE))
        norm = dual_x.square().addcmul_(dual_y, dual_y).sqrt_()
        dual *= (edge_weights / norm.maximum(edge_weights))[:, None]
        torch.add(dual_x, dual_y, out=force).add_(data_term)
        for component, _, _, shifted_force in axis_views:
            shifted_force.sub_(component)
        previous, membership = membership, membership.add(force, alpha=_PRIMAL_STEP_SIZE)
        torch.lerp(previous, membership.clamp_(0, 1), 2.0, out=extrapolated)
    return membership, dual


def _initialise_mixtures(statistics: Tensor, phases: Tensor, min_variances: Tensor) -> Tensor:
    """Fit to the (B, 2, N) pixel weights `phases`, starting from quantiles from dark to light."""
    sort_keys = statistics[:, 1] + statistics[:, 2]
    order = sort_keys.argsort(dim=1, stable=True)[:, None].expand_as(phases)
    cumulative = phases.gather(2, order).cumsum(2)
    quantiles = cumulative.scatter(2, order, cumulative / (cumulative[..., -1:] + 1e-6))
    components = (quantiles * _COMPONENT_COUNT).long().clamp(max=_COMPONENT_COUNT - 1)
    responsibilities = one_hot(components, _COMPONENT_COUNT).mT
    for _ in range(2):
        mixtures = _fit_mixtures(statistics, responsibilities, phases, min_variances)
        responsibilities = _compute_log_densities(mixtures, statistics).softmax(2)
    return _fit_mixtures(statistics, responsibilities, phases, min_variances)


def _compute_log_densities(mixtures: Tensor, statistics: Tensor) -> Tensor:
    """Return the (B, 2, K, N) log density of each weighted component, up to a constant."""
    return (mixtures.flatten(1, 2) @ statistics).unflatten(1, mixtures.shape[1:3])


def _fit_mixtures(
    statistics: Tensor, responsibilities: Tensor, phases: Tensor, min_variances: Tensor
) -> Tensor:
    """Run the M step, for (B, 2, K, N) `responsibilities` and (B, 2, N) pixel weights `phases`."""
    weights, dimension = responsibilities * phases[:, :, None], len(min_variances) + 1
    sums = (weights.flatten(1, 2) @ statistics.mT).view(*weights.shape[:3], dimension, dimension)
    counts = sums[..., 0, 0] + 1e-6
    moments = sums / counts[..., None, None] + torch.diag(pad(min_variances, (1, 0)))
    moments[..., 0, 0] = 1
    # The inverse of the moments about the origin gives the squared Mahalanobis distance, plus 1.
    mixtures = -0.5 * torch.linalg.inv_ex(moments).inverse
    log_fractions = (counts / counts.sum(2, keepdim=True)).log()
    mixtures[..., 0, 0] += log_fractions - 0.5 * torch.linalg.slogdet(moments).logabsdet
    return mixtures.flatten(3)
