"""The mask of a leaf, from its bounding box or from the whole image.

An image is (3, H, W), uint8 or float in [0, 1]; its mask is bool (H, W). A box is `xyxy` or None.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from leafspot.images.conversion import to_float
from leafspot.ops import colour
from leafspot.ops.chan_vese.convex import (
    PyramidLevel,
    apply_box_blur,
    compute_squared_gradient,
    refine_contour,
    segment_two_phase,
)
from leafspot.ops.chan_vese.level_set import evolve_level_set
from leafspot.ops.crops import Crop, compute_weighted_mean, resize_image, resize_map

type Box = Sequence[float] | None

_PATCH_SHAPE = (256, 256)  # every crop becomes square, so a long leaf is solved like a round one
_GRID_SIZE = 128
_LEVELS = (PyramidLevel(32, 3.0, 6), PyramidLevel(64, 4.0, 3), PyramidLevel(_GRID_SIZE, 12.0, 2))
_MIN_VARIANCES = (2e-3, 2e-3, 2e-3, 3e-4, 3e-4)  # of three colour and two texture features
_CROP_MARGIN = 0.15  # a fraction of the box, from which the background is modelled
_RADIAL_PRIOR_SLOPE = 1.2  # the fall in log odds from the centre of a box to its edge
_OUTSIDE_PRIOR_SLOPE = 100.0  # the same, outside the box
_MIN_RELATIVE_AREA = 0.04  # of a leaf without a box, as a fraction of the largest component
_MIN_IMAGE_FRACTION = 2e-3  # the same, as a fraction of the image
_MAX_RECTANGULARITY = 0.9  # the area of a dead leaf over that of its minimum-area rectangle
_MIN_GREY_CONTRAST = 8  # between the means of the two phases; less is noise
_MIN_LEAF_EDGE_GRADIENT = 0.17  # of colour, between two leaves; within one leaf it is less


def segment_leaves_by_colour(images: Sequence[Tensor], boxes: Sequence[Box]) -> list[Tensor]:
    """Segment by colour and texture, which separates a leaf in focus from blurred foliage."""
    crops = [_make_crop(image, box, _CROP_MARGIN) for image, box in zip(images, boxes, strict=True)]
    regions = [crop.extract(image) for crop, image in zip(crops, images, strict=True)]
    patches = torch.stack([resize_image(region, _PATCH_SHAPE).contiguous() for region in regions])
    grids = avg_pool2d(patches, 2)
    initialisations = [
        _initialise_from_border(rgb, crop) if box is None else _initialise_from_box(rgb, crop, box)
        for box, crop, rgb in zip(boxes, crops, grids, strict=True)
    ]
    seeds, prior = map(torch.stack, zip(*initialisations, strict=True))
    memberships = segment_two_phase(
        _compute_features(patches), patches.new_tensor(_MIN_VARIANCES), seeds, prior, _LEVELS
    )
    masks = []
    for image, box, crop, region, rgb, membership, inside_seed in zip(
        images, boxes, crops, regions, grids, memberships, seeds[:, 0], strict=True
    ):
        if math.prod(_make_crop(image, box).shape) > 0.97 * image[0].numel():
            membership = _merge_close_up_phases(membership, rgb)
        if box is not None and membership.sum() < 0.05 * inside_seed.sum():
            membership = inside_seed  # no contrast: fall back on the ellipse in the box
        inside = refine_contour(membership, rgb, region)
        masks.append(_select_components(inside, crop, image, allow_multiple=box is None))
    return masks


def segment_leaves_by_intensity(
    images: Sequence[Tensor],
    boxes: Sequence[Box],
    mu: float,
    nu: float,
    time_step: float,
    iterations: int,
) -> list[Tensor]:
    """Segment each greyscale crop with `evolve_level_set`, in batches of equal shape."""
    crops = [_make_crop(image, box) for image, box in zip(images, boxes, strict=True)]
    regions = [crop.extract(image) for crop, image in zip(crops, images, strict=True)]
    masks: dict[int, Tensor] = {}
    for shape in {crop.shape for crop in crops}:
        indices = [index for index, crop in enumerate(crops) if crop.shape == shape]
        grey = torch.stack([colour.to_greyscale(to_float(regions[i]).float()) for i in indices])
        insides = evolve_level_set(grey, mu, nu, time_step, iterations)
        for i, inside in zip(indices, insides, strict=True):
            leaf = _select_leaf_phase(inside, regions[i], has_box=boxes[i] is not None)
            masks[i] = _select_components(leaf, crops[i], images[i], boxes[i] is None)
    return [masks[index] for index in range(len(images))]


def keep_largest_component(mask: Tensor) -> Tensor:
    """Return the largest connected component of `mask`, with its holes filled."""
    return _select_components(mask, _make_crop(mask, None), mask, allow_multiple=False)


def _make_crop(image: Tensor, box: Box, margin: float = 0) -> Crop:
    height, width = image.shape[-2:]
    return Crop.from_box((0, 0, width, height) if box is None else box, (height, width), margin)


def _compute_features(patches: Tensor) -> Tensor:
    """Return the opponent colours, and the log of local gradient and high-pass magnitudes."""
    colours = colour.to_opponent_colours(patches)
    high_pass = 3 * (colours[:, :1] - apply_box_blur(colours[:, :1])).abs()
    textures = torch.cat([compute_squared_gradient(colours)[:, None].sqrt(), high_pass], 1)
    textures = 0.15 * (avg_pool2d(textures, 8) + 0.005).log() + 0.5
    return torch.cat([avg_pool2d(colours, 2), resize_map(textures, [_GRID_SIZE] * 2)], 1)


def _initialise_from_box(rgb: Tensor, crop: Crop, box: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return the seeds and the prior of a leaf that fills the ellipse inscribed in `box`."""
    euclidean, chebyshev = crop.compute_centre_distances(box, _GRID_SIZE, rgb.device)
    outside_distance = (chebyshev - 1).clamp(min=0)
    inside_seed = torch.sigmoid(10 * (1 - euclidean)) * (outside_distance == 0)
    prior = _RADIAL_PRIOR_SLOPE * (0.9 - euclidean) - _OUTSIDE_PRIOR_SLOPE * outside_distance
    return torch.stack([inside_seed, 1 - inside_seed]), prior


def _initialise_from_border(rgb: Tensor, crop: Crop) -> tuple[Tensor, Tensor]:
    """Return the seeds and the prior of a border that is background wherever it is not green."""
    euclidean, chebyshev = crop.compute_centre_distances(crop, _GRID_SIZE, rgb.device)
    vegetation, border = colour.compute_vegetation_score(rgb), (chebyshev > 0.94).float()
    leaf_score = torch.maximum(vegetation, colour.compute_yellowness(rgb))
    centre = torch.exp(-2 * euclidean.square()) * (1 - border)
    # Shadows contrast with a neutral background too, but lack the colour of any leaf in the image.
    neutral = (1 - leaf_score) * _compute_border_mean(1 - leaf_score) ** 2
    neutral *= (20 * leaf_score.mean()).clamp(max=1)
    seeds = [centre * (0.3 + vegetation), border * (1.05 - vegetation) + 0.15 * neutral]
    return torch.stack(seeds), -0.15 - neutral - 1.5 * border * (1 - vegetation)


def _merge_close_up_phases(membership: Tensor, rgb: Tensor) -> Tensor:
    """Rejoin a leaf that extends beyond the image, which a two-phase model splits regardless."""
    vegetation = colour.compute_vegetation_score(rgb)
    if compute_weighted_mean(vegetation, 1 - membership) > 0.5:  # foliage, or the same leaf
        contour, gradient = (
            compute_squared_gradient(maps[None]).sqrt()
            for maps in (membership[None], colour.to_opponent_colours(rgb))
        )
        is_leaf = membership.mean() > 0.12 and compute_weighted_mean(vegetation, membership) > 0.3
        if not (is_leaf and compute_weighted_mean(gradient, contour) > _MIN_LEAF_EDGE_GRADIENT):
            return torch.ones_like(membership)
    for min_border_fraction, score in ((0.3, vegetation), (0.55, colour.compute_yellowness(rgb))):
        if _compute_border_mean(membership) > min_border_fraction:
            membership = membership.maximum(
                (apply_box_blur(apply_box_blur(score[None]))[0] > 0.5).float()
            )
    return membership


def _compute_border_mean(values: Tensor) -> Tensor:
    return torch.cat([values[0], values[-1], values[:, 0], values[:, -1]]).float().mean()


def _select_leaf_phase(inside: Tensor, image: Tensor, has_box: bool) -> Tensor:
    """Return the greener phase, or else the one off the border. The energy is symmetric in them."""
    stride = max(max(inside.shape) // 64, 1)
    sampled, rgb = inside[::stride, ::stride], to_float(image[:, ::stride, ::stride])
    if not has_box and colour.compute_vegetation_score(rgb).mean() > 0.9:
        return torch.ones_like(inside)
    means = compute_weighted_mean(rgb[:, None, None], torch.stack([sampled, ~sampled]))
    area_fraction = inside.count_nonzero() / inside.numel()
    if area_fraction in (0, 1) or colour.to_greyscale(means).diff().abs() < _MIN_GREY_CONTRAST:
        return torch.full_like(inside, has_box)
    vegetation_deficit = colour.compute_vegetation_score(means).round().diff()
    is_leaf = area_fraction - _compute_border_mean(inside) - vegetation_deficit > 0
    return inside if is_leaf else ~inside


def _select_components(inside: Tensor, crop: Crop, image: Tensor, allow_multiple: bool) -> Tensor:
    """Return the main components of a crop's mask, at the size of `image`.

    Holes are filled, as they are lesions.
    """
    pixels = inside.cpu().numpy().view(np.uint8)
    contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) + len(contour) for contour in contours]
    min_area = max(areas, default=0)
    if allow_multiple:
        min_area = max(min_area * _MIN_RELATIVE_AREA, _MIN_IMAGE_FRACTION * pixels.size)
    selected = [contour for contour, area in zip(contours, areas, strict=True) if area >= min_area]
    if allow_multiple and len(selected) > 1:
        selected = [c for c in selected if _is_leaf_component(c, crop.extract(image))] or selected
    mask = np.zeros(image.shape[-2:], np.uint8)
    cv2.drawContours(mask, selected, -1, 1, cv2.FILLED, offset=crop[:2])
    return torch.from_numpy(mask.view(np.bool_)).to(image.device)


def _is_leaf_component(contour: np.ndarray, image: Tensor) -> bool:
    """Return whether it is green, or brown and not rectangular, unlike a ruler, tag or coin."""
    stride = max(max(cv2.boundingRect(contour)[2:]) // 64, 1)
    rgb = image[:, ::stride, ::stride]
    inside = cv2.fillPoly(np.zeros(rgb.shape[1:], np.uint8), [contour // stride], 1)
    rgb = to_float(rgb[:, torch.from_numpy(inside > 0).to(image.device)])[..., None]
    max_area = _MAX_RECTANGULARITY * math.prod(cv2.minAreaRect(contour)[1])
    is_green = (colour.compute_vegetation_score(rgb) * (rgb[1] > rgb[0])).mean() > 0.3
    return bool(
        is_green
        or (colour.compute_yellowness(rgb).mean() > 0.3 and cv2.contourArea(contour) <= max_area)
    )
