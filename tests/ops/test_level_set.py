import numpy as np
import pytest
import torch
from helpers import (
    compute_mask_iou,
    make_ellipse_mask,
)
from skimage.segmentation import chan_vese as scikit_chan_vese

from leafspot.ops.chan_vese.level_set import evolve_level_set


@pytest.mark.parametrize(("size", "mu", "noise"), [(96, 1, 0), (96, 3000, 35), (300, 3000, 35)])
def test_level_set_matches_scikit_image(size, mu, noise):
    shape = make_ellipse_mask((size, size), np.array([0.2, 0.3, 0.7, 0.8]) * size)
    shape[size // 6 : size // 2, size // 2 : size * 5 // 6] = True
    grey = np.where(shape, 180.0, 60) + np.random.default_rng(0).normal(0, noise, shape.shape)
    y, x = np.indices(shape.shape) - (size - 1) / 2
    weight, circle = np.ptp(grey) ** 2, 1 - np.hypot(x, y) / (size * 2**0.5 / 3)
    reference = scikit_chan_vese(grey, mu, weight, weight, 0, 150, 0.1, circle)
    actual = evolve_level_set(torch.tensor(grey).float()[None], mu, 0, 0.1, 800)[0]
    assert compute_mask_iou(actual, reference) > 0.98 and compute_mask_iou(actual, shape) > 0.98


def test_area_weight_shrinks_inside():
    y, x = np.indices((64, 64)) - 31.5
    cone = torch.tensor(200 - 4 * np.hypot(x, y)).float()[None]
    assert (
        evolve_level_set(cone, 1, 1500, 0.1, 800).sum()
        < 0.8 * evolve_level_set(cone, 1, 0, 0.1, 800).sum()
    )
