"""Decide whether two feature records show one photo: align them, then compare the overlap."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from leafspot.data.duplicates.features import (
    CELL_BIT_COUNT,
    CELL_FRAMES,
    POSE_FRAMES,
    PatchSampler,
    decode_frames,
    decode_thumbnail,
)

_MAX_POSE_DISTANCE = 10  # of 64 bits
_MAX_KEYPOINT_DISTANCE = 18  # of 64 bits
_MAX_MATCH_COUNT = 80
_MIN_INLIER_COUNT = 6
_MAX_ZOOM = 6

# A cell's mismatch is the fraction of its coefficients' magnitude that has the wrong sign.
_MAX_MISMATCH = 0.28  # unrelated content has about 0.5
_AGREEING_MISMATCH = 0.11
_EXACT_MISMATCH = 0.08
_NOISE_MAGNITUDE = 10
_TEXTURED_MAGNITUDE = 3
_MIN_AGREEING_CELL_COUNT = 4

_SHIFTS = np.array(list(itertools.product(np.linspace(-0.12, 0.12, 9), repeat=2)))
_CHANCE_MATCH_COUNT = 26  # different leaves of one shape have up to this many keypoint matches
_MIN_WARPED_CELL_COUNT = 20
_MIN_SHIFTED_FRACTION = 0.65  # of the textured cells agree at some shift
_MAX_UNSHIFTED_RATIO = 0.78  # of those agree without one

_MIN_BACKGROUND_MATCH_COUNT = 20
_MIN_SCENE_MATCH_COUNT = 30
_MIN_SCENE_AGREEMENT = 0.2  # of the textured cells
_IDENTICAL_MISMATCH = 0.02
_MAX_IDENTICAL_RATIO = 0.55  # of the agreeing cells


# One photo's cells, the other's thumbnail, and the transform from the first to the second.
type _View = tuple[np.ndarray, PatchSampler, np.ndarray]


def is_duplicate(
    source: np.void, target: np.void, source_thumbnail: bytes | None, target_thumbnail: bytes
) -> bool:
    """Return whether two records overlap in one photo. A model's fingerprint has no thumbnail."""
    make_views = partial(_make_views, source, target, source_thumbnail, target_thumbnail)
    # The whole-image descriptors also align stretched photos, and those without keypoints.
    distances = np.bitwise_count(source["poses"][0] ^ target["poses"])
    pose = POSE_FRAMES[distances.argmin()]
    if distances.min() <= _MAX_POSE_DISTANCE and _is_affine_duplicate(make_views(pose)):
        return True
    transform, match_count = _estimate_transform(source["keypoints"], target["keypoints"])
    if transform is None:
        return False
    views = make_views(transform)
    return _is_affine_duplicate(views) or _is_warped_duplicate(views, match_count)


def compare_scenes(
    source: np.void, target: np.void, source_thumbnail: bytes, target_thumbnail: bytes
) -> Literal["unrelated", "background", "scene"]:
    """Return what two photos that are not duplicates have in common.

    A second shot of a scene has many keypoint matches, but parallax and motion leave few cells
    exactly alike. A flat background behind another leaf matches exactly, or has fewer matches.
    """
    transform, match_count = _estimate_transform(source["keypoints"], target["keypoints"])
    if transform is None or match_count < _MIN_BACKGROUND_MATCH_COUNT:
        return "unrelated"
    views = _make_views(source, target, source_thumbnail, target_thumbnail, transform)
    errors, totals = _compare_cells(views)
    is_textured = totals > _TEXTURED_MAGNITUDE
    identical_count, agreeing_count = (
        (is_textured & (errors < mismatch * totals)).sum()
        for mismatch in (_IDENTICAL_MISMATCH, _AGREEING_MISMATCH)
    )
    has_parallax = identical_count < _MAX_IDENTICAL_RATIO * agreeing_count
    # Leaves of one shape reach a high count in one direction only, and hardly any cell agrees.
    match_count = min(match_count, _estimate_transform(target["keypoints"], source["keypoints"])[1])
    is_similar = agreeing_count >= _MIN_SCENE_AGREEMENT * is_textured.sum()
    is_scene = has_parallax and is_similar and match_count >= _MIN_SCENE_MATCH_COUNT
    return "scene" if is_scene else "background"


def _make_views(
    source: np.void,
    target: np.void,
    source_thumbnail: bytes | None,
    target_thumbnail: bytes,
    transform: np.ndarray,
) -> list[_View]:
    views = [(source["cells"], decode_thumbnail(target_thumbnail), transform)]
    if source_thumbnail is not None:
        views.append(
            (target["cells"], decode_thumbnail(source_thumbnail), np.linalg.inv(transform))
        )
    return views


def _is_affine_duplicate(views: Sequence[_View]) -> bool:
    """Return whether some cells agree, and none is contradicted.

    That keeps different leaves on one background apart, however much of the background matches.
    """
    errors, totals = _compare_cells(views)
    is_contradicted = errors > _MAX_MISMATCH * (totals + _NOISE_MAGNITUDE)
    is_agreeing = errors < _AGREEING_MISMATCH * (totals - 1)  # a blank cell confirms nothing
    return not is_contradicted.any() and is_agreeing.sum() >= _MIN_AGREEING_CELL_COUNT


def _is_warped_duplicate(views: Sequence[_View], match_count: int) -> bool:
    """Return whether most cells agree once shifted, as after an elastic or perspective warp.

    A shared background fails this test, as its cells agree without a shift. So do the outlines of
    similar leaves, which agree at many shifts.
    """
    errors, totals = _compare_cells(views)
    is_textured = totals[:, 0] > _TEXTURED_MAGNITUDE
    if is_textured.sum() < _MIN_WARPED_CELL_COUNT:
        return False
    unshifted = (errors < _AGREEING_MISMATCH * totals)[is_textured].mean()
    min_unshifted, min_located = (0, 0.35) if match_count > _CHANCE_MATCH_COUNT else (0.3, 0.5)
    if not min_unshifted <= unshifted <= _MAX_UNSHIFTED_RATIO:
        return False
    errors, totals = (array[is_textured] for array in _compare_cells(views, _SHIFTS))
    shifted = (errors < _AGREEING_MISMATCH * (totals - 1)).any(1).mean()
    # A cell is located if it matches exactly at a single shift.
    shift_counts = (errors < _EXACT_MISMATCH * (totals - 1)).sum(1)
    located = (shift_counts == 1).sum() / max((shift_counts <= 1).sum(), _MIN_WARPED_CELL_COUNT)
    return (
        shifted >= _MIN_SHIFTED_FRACTION
        and unshifted <= _MAX_UNSHIFTED_RATIO * shifted
        and located >= min_located
    )


def _compare_cells(
    views: Sequence[_View], shifts: Any = ((0, 0),)
) -> tuple[np.ndarray, np.ndarray]:
    """Return the magnitude with the wrong sign, and the total, by overlapping cell and shift."""
    errors, totals = [], []
    for cells, sampler, transform in views:
        is_visible = (cells != 0) & (sampler.compute_coverage(transform @ CELL_FRAMES) == 1)
        frames = np.repeat(CELL_FRAMES[is_visible, None], len(shifts), axis=1)
        frames[..., :2, 2] += shifts
        coefficients = sampler.compute_coefficients(transform @ frames.reshape(-1, 3, 3))
        coefficients = coefficients[:, :CELL_BIT_COUNT].reshape(-1, len(shifts), CELL_BIT_COUNT)
        bits = np.unpackbits(cells[is_visible].view(np.uint8)).reshape(-1, 1, CELL_BIT_COUNT)
        errors.append((np.abs(coefficients) * ((coefficients > 0) != bits)).mean(2))
        totals.append(np.abs(coefficients).mean(2))
    return np.concatenate(errors), np.concatenate(totals)


def _estimate_transform(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray | None, int]:
    """Return the transform from `source` to `target`, or None, and the consistent match count."""
    distances = np.bitwise_count(source["descriptor"][:, None] ^ target["descriptor"])
    distances[source["descriptor"] == 0] = distances[:, target["descriptor"] == 0] = 64
    source_frames, target_frames = decode_frames(source), decode_frames(target)
    rows = np.argsort(distances.min(1), kind="stable")[:_MAX_MATCH_COUNT]
    rows = rows[distances[rows].min(1) <= _MAX_KEYPOINT_DISTANCE]
    if len(rows) < _MIN_INLIER_COUNT:
        return None, 0
    columns = distances[rows].argmin(1)
    is_consistent = _select_consistent_matches(source_frames[rows], target_frames[columns])
    rows, columns = rows[is_consistent], columns[is_consistent]
    if len(rows) < _MIN_INLIER_COUNT:
        return None, 0
    affine, inliers = cv2.estimateAffine2D(
        source_frames[rows, :2, 2],
        target_frames[columns, :2, 2],
        ransacReprojThreshold=0.025,  # an image's side is 2
        maxIters=100,
    )
    if affine is None or inliers.sum() < _MIN_INLIER_COUNT or not np.isfinite(affine).all():
        return None, 0
    similar_rows, similar_columns = np.nonzero(distances <= _MAX_KEYPOINT_DISTANCE)
    affine = _refine_affine(
        affine, source_frames[similar_rows, :, 2], target_frames[similar_columns, :2, 2]
    )
    zooms = np.linalg.svdvals(affine[:, :2])
    is_plausible = zooms.min() > 1 / _MAX_ZOOM and zooms.max() < _MAX_ZOOM
    return np.vstack([affine, [0, 0, 1]]) if is_plausible else None, len(rows)


def _select_consistent_matches(source_frames: np.ndarray, target_frames: np.ndarray) -> np.ndarray:
    """Each match implies a rough transform. Return the largest set that agrees with one of them."""
    # The offset keeps a frame that was rounded to a singular matrix invertible.
    transforms = target_frames @ np.linalg.inv(source_frames + 1e-6 * np.eye(3))
    source_points, target_points = source_frames[:, :, 2], target_frames[:, :, 2]
    errors = np.linalg.norm(transforms @ source_points.T - target_points.T, axis=1)
    linear = transforms[:, :2, :2].reshape(-1, 4)
    agrees = cdist(linear, linear) < 0.7 * np.linalg.norm(linear, axis=1, keepdims=True)
    agrees &= errors <= 0.04 + 0.4 * cdist(target_points, target_points)
    return agrees[agrees.sum(1).argmax()]


def _refine_affine(
    affine: np.ndarray, source_points: np.ndarray, target_points: np.ndarray
) -> np.ndarray:
    """Reweighted least squares over all similar keypoints, of which most are outliers."""
    for radius in (0.04, 0.03, 0.02, 0.0125, 0.0125):
        errors = np.linalg.norm(source_points @ affine.T - target_points, axis=1, keepdims=True)
        weights = (errors < 4 * radius) / (1 + (errors / radius) ** 2)
        affine = np.linalg.lstsq(source_points * weights, target_points * weights)[0].T
    return affine
