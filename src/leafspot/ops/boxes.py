"""Box arithmetic that broadcasts, and reads no value on the host. Boxes are (..., 4) `xyxy`."""

import math

import torch
from torch import Tensor

_MAX_LOG_SCALE = math.log(64)
_EPSILON = 1e-9
_COVERAGE_CHUNK_SIZE = 32


def compute_box_sizes(boxes: Tensor) -> Tensor:
    """Return widths and heights, (..., 2)."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_box_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def rescale_boxes(boxes: Tensor, old_size: tuple[int, int], new_size: tuple[int, int]) -> Tensor:
    """Map boxes from an image of one (width, height) to the same image at another."""
    return boxes * boxes.new_tensor([new_size[0] / old_size[0], new_size[1] / old_size[1]] * 2)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip boxes (B, N, 4) to their images, whose widths and heights are `image_sizes` (B, 2)."""
    return boxes.clamp(min=0).minimum(image_sizes.repeat(1, 2)[:, None].to(boxes))


def decode_boxes(deltas: Tensor, reference_boxes: Tensor) -> Tensor:
    """Shift and scale `reference_boxes` by (dx, dy, log dw, log dh)."""
    sizes = compute_box_sizes(reference_boxes)
    centres = compute_box_centres(reference_boxes) + deltas[..., :2] * sizes
    half_sizes = deltas[..., 2:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() * sizes / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the area of the intersection of each pair of boxes."""
    width = torch.minimum(a[..., 2], b[..., 2]).sub_(torch.maximum(a[..., 0], b[..., 0]))
    height = torch.minimum(a[..., 3], b[..., 3]).sub_(torch.maximum(a[..., 1], b[..., 1]))
    return width.clamp_(min=0).mul_(height.clamp_(min=0))


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersection(a, b)
    union = (compute_box_areas(a) + compute_box_areas(b)).sub_(intersection)
    return intersection / union.clamp(min=_EPSILON)


def compute_coverage(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return the largest fraction of each of `boxes` (..., N, 4) in one of `regions` (..., M, 4).

    The result is (..., N). Memory does not grow with M.
    """
    # With each coordinate contiguous in memory, a CPU vectorises the pairwise operations.
    boxes = boxes.mT.contiguous().mT
    intersection = torch.zeros_like(boxes[..., 0])
    for chunk in regions.split(_COVERAGE_CHUNK_SIZE, -2) if regions.numel() else ():
        areas = compute_intersection(boxes[..., None, :, :], chunk[..., None, :])
        intersection = intersection.maximum(areas.amax(-2))
    return intersection / compute_box_areas(boxes).clamp(min=_EPSILON)
