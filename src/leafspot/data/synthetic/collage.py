"""Field-like collages of extracted leaves, to train a locator without field photos.

A leaf is a uint8 (H, W, 4) array whose last channel is its mask.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from leafspot.images.conversion import Pixels

_SOIL_COLOURS = np.array([(150, 120, 95), (110, 90, 75), (170, 160, 150), (190, 150, 115)])
_SKIN_COLOUR = np.array((205, 150, 125))


def make_background(leaves: Sequence[Pixels], size: int, rng: Generator) -> Pixels:
    """Return a square of paper, soil, or foliage too small or too blurred to be the subject."""
    kind = rng.choice(["paper", "soil", "foliage"], p=[0.15, 0.2, 0.65])
    if kind == "paper":
        colour = rng.uniform(0, 255) + rng.normal(0, 12, 3)
        return _make_texture(colour, size, rng.uniform(0, 0.06), rng)
    colour = _SOIL_COLOURS[rng.integers(len(_SOIL_COLOURS))] * rng.uniform(0.7, 1.2)
    brightness = rng.uniform(0.15, 1) if kind == "foliage" else 1
    canvas = _make_texture(colour * brightness, size, rng.uniform(0.08, 0.22), rng)
    length = size * 2 ** rng.uniform(-4, -1.2)
    density = rng.uniform(1.5, 5) if kind == "foliage" else rng.uniform(0, 0.1)
    count, leaf_colour = min(int(density * (size / length) ** 2), 500), _sample_leaf_colour(rng)
    indices = rng.integers(len(leaves), size=8).tolist()
    templates = [_shrink_leaf(leaves[index], 1.3 * length) for index in indices]
    for index in range(count):
        brightness = 0.35 + 0.8 * (index + 1) / count  # lower leaves are shaded
        colour = leaf_colour * brightness * rng.uniform(0.7, 1.3) * rng.uniform(0.92, 1.08, 3)
        leaf = _recolour_leaf(templates[index % len(templates)], colour, 0.6)
        _paste_leaf(canvas, leaf, rng.uniform(0, size, 2), length * rng.uniform(0.6, 1.4), rng)
    sigma = rng.uniform(0.02, 0.06) * length if kind == "foliage" else 0
    return cv2.GaussianBlur(canvas, (0, 0), sigma) if sigma else canvas  # type: ignore[return-value]


def make_collage(
    leaves: Sequence[Pixels], background: Pixels, size: int, rng: Generator
) -> tuple[Pixels, np.ndarray]:
    """Return a square crop of `background` with 0 to 4 leaves, and their (N, 4) boxes."""
    crop_size = int(min(background.shape[:2]) * rng.uniform(0.6, 1))
    top, left = rng.integers(0, np.array(background.shape[:2]) - crop_size + 1)
    crop = cv2.resize(background[top : top + crop_size, left : left + crop_size], (size, size))
    canvas: Any = cv2.transform(crop, np.diag(rng.uniform(0.75, 1.3) * rng.uniform(0.9, 1.1, 3)))
    mean_colour = canvas.mean((0, 1))

    count = rng.choice(5, p=[0.06, 0.72, 0.1, 0.07, 0.05])
    centres = rng.permutation(np.array([(1, 1), (1, 3), (3, 1), (3, 3)]) * size / 4)
    instance_map = np.zeros((size, size), np.uint8)
    for index in range(count):
        if count > 1:
            length, centre = rng.uniform(0.25, 0.6), centres[index] + rng.normal(0, size / 16, 2)
        else:
            length = rng.uniform(1.3, 3) if rng.random() < 0.12 else rng.triangular(0.25, 0.9, 1.2)
            centre = size * (0.5 + rng.normal(0, max(0.22 * (1 - length), 0.04), 2))
        if rng.random() < 0.3:
            _draw_finger(canvas, centre + rng.uniform(-0.45, 0.45, 2) * length * size, rng)
        leaf = _shrink_leaf(leaves[int(rng.integers(len(leaves)))], length * size)
        region, mask = _paste_leaf(
            canvas, _augment_leaf(leaf, mean_colour, rng), centre, length * size, rng
        )
        instance_map[region][mask] = index + 1
    rectangles = [cv2.boundingRect((instance_map == i + 1).view(np.uint8)) for i in range(count)]
    boxes = [(x, y, x + w, y + h) for x, y, w, h in rectangles if min(w, h) >= 4]
    return canvas, np.array(boxes, np.float32).reshape(-1, 4)


def _sample_leaf_colour(rng: Generator) -> np.ndarray:
    """Return an RGB colour between yellow-green and blue-grey, of any brightness."""
    hsv = np.array([[rng.uniform((55, 0.15, 70), (155, 0.7, 200))]], np.float32)
    if rng.random() < 0.5:
        hsv[..., 0] = rng.uniform(70, 105)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0]


def _make_texture(colour: np.ndarray, size: int, noise_std: float, rng: Generator) -> Pixels:
    gain = np.ones((size, size), np.float32)
    for grid_size in (3, 8, 24, 64, 160):
        noise = rng.normal(0, noise_std * rng.uniform(0.2, 1), (grid_size, grid_size))
        gain += cv2.resize(noise.astype(np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
    return (gain[..., None] * colour).clip(0, 255).astype(np.uint8)


def _shrink_leaf(leaf: Pixels, max_length: float) -> Pixels:
    scale = min(max_length / max(leaf.shape[:2]), 1)
    size = [max(round(length * scale), 2) for length in leaf.shape[1::-1]]
    return cv2.resize(leaf, size, interpolation=cv2.INTER_AREA)  # type: ignore[return-value]


def _recolour_leaf(leaf: Pixels, colour: np.ndarray, contrast: float) -> Pixels:
    """Set the leaf's mean to `colour`, and scale its texture by `contrast`."""
    mean = np.array(cv2.mean(leaf, np.ascontiguousarray(leaf[..., 3]))[:3])
    offset = np.pad(colour - contrast * mean, (0, 1))
    matrix = np.column_stack([np.diag([contrast] * 3 + [1]), offset]).astype(np.float64)
    return cv2.transform(leaf, matrix)  # type: ignore[return-value]


def _augment_leaf(leaf: Pixels, background_colour: np.ndarray, rng: Generator) -> Pixels:
    """Recolour the leaf, sometimes to `background_colour`, and add random lesions."""
    if (draw := rng.random()) < 0.75:
        colour = (
            background_colour * rng.uniform(0.8, 1.5) if draw < 0.25 else _sample_leaf_colour(rng)
        )
        leaf = _recolour_leaf(leaf, colour, rng.uniform(0.4, 1.1))
    spotted, size = leaf.copy(), np.array(leaf.shape[1::-1])
    colour = (
        rng.uniform(150, 230) * np.ones(3)
        if rng.random() < 0.4
        else rng.uniform(0.5, 1.5) * np.array([120, 75, 50])
    )
    radius = size.max() * 2 ** rng.uniform(-7, -4)
    for centre in rng.integers(0, size, (rng.integers(80) * (rng.random() < 0.6), 2)).tolist():
        cv2.circle(spotted, centre, round(radius * rng.uniform(0.4, 1.4)), colour.tolist(), -1)
    spotted[..., 3] = leaf[..., 3]
    opacity = rng.uniform(0.3, 0.9)
    return cv2.addWeighted(spotted, opacity, leaf, 1 - opacity, 0)  # type: ignore[return-value]


def _draw_finger(canvas: Pixels, tip: np.ndarray, rng: Generator) -> None:
    base = tip + (tip - len(canvas) / 2 + rng.normal(0, len(canvas) / 8, 2)) * 4
    colour = _SKIN_COLOUR * rng.uniform(0.45, 1.15) * rng.uniform(0.95, 1.05, 3)
    ends, width = np.array([tip, base], int).tolist(), int(len(canvas) * rng.uniform(0.1, 0.25))
    cv2.line(canvas, ends[0], ends[1], colour.tolist(), width, cv2.LINE_AA)


def _paste_leaf(
    canvas: Pixels, leaf: Pixels, centre: np.ndarray, length: float, rng: Generator
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Paste with a random rotation, flip and stretch. Return the region and its mask."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.integers(4) * np.pi / 2
    cos, sin, size = np.cos(angle), np.sin(angle), np.array(leaf.shape[1::-1])
    scales = np.where(size == size.max(), 1, 2 ** rng.uniform(-0.5, 0.7)) * length / size.max()
    linear = np.array([[cos, -sin], [sin, cos]]) * scales * (1, rng.choice([-1, 1]))
    half_extent = np.abs(linear) @ size / 2
    start = np.floor(centre - half_extent).clip(0, len(canvas) - 1).astype(int)
    end = np.ceil(centre + half_extent).clip(start + 1, len(canvas)).astype(int)
    matrix = np.column_stack([linear, centre - start - linear @ size / 2])
    warped = cv2.warpAffine(leaf, matrix, (end - start).tolist())
    region = np.s_[start[1] : end[1], start[0] : end[0]]
    alpha = warped[..., 3] * np.float32(1 / 255)
    canvas[region] = cv2.blendLinear(warped[..., :3], canvas[region], alpha, 1 - alpha)
    return region, alpha > 0.5
