"""The regions that an RoI head trains on, with fixed shapes.

Shapes: B images, N padded regions and G padded ground-truth boxes in an image.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from leafspot.ops.boxes import compute_coverage, compute_iou
from leafspot.structures import PredictionBatch, TargetBatch

_POSITIVE_IOU = 0.5


class MatchedRegions(NamedTuple):
    """Regions, each with the ground-truth box that it overlaps most."""

    boxes: Tensor  # (B, N, 4)
    gt_boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N); a class index even where the region is no positive
    is_positive: Tensor  # (B, N)
    is_valid: Tensor  # (B, N); false for padding, and for negatives inside an ignored box


def match_regions(
    proposals: PredictionBatch, targets: TargetBatch, max_gt_count: int
) -> MatchedRegions:
    """Match the proposals, and up to `max_gt_count` random ground-truth boxes of each image."""
    priorities = torch.rand_like(targets.boxes[..., 0]) + targets.is_valid
    indices = priorities.topk(min(max_gt_count, priorities.shape[1])).indices
    boxes = torch.cat([proposals.boxes, targets.boxes.take_along_dim(indices[..., None], 1)], 1)
    is_valid = torch.cat([proposals.is_valid, targets.is_valid.gather(1, indices)], 1)
    boxes = boxes.where(is_valid[..., None], 0)  # a NaN would be an index in RoI pooling

    ious = compute_iou(boxes[:, :, None], targets.boxes[:, None])
    ious, gt_indices = ious.mul_(targets.is_valid[:, None]).max(2)
    is_positive = is_valid & (ious >= _POSITIVE_IOU)
    return MatchedRegions(
        boxes,
        targets.boxes.take_along_dim(gt_indices[..., None], 1),
        targets.labels.gather(1, gt_indices),
        is_positive,
        is_positive | (is_valid & (compute_coverage(boxes, targets.ignored_boxes) <= 0.5)),
    )


def sample_regions(regions: MatchedRegions, count: int) -> MatchedRegions:
    """Draw `count` regions of each image: positives for up to half, and negatives for the rest."""
    noise = torch.rand_like(regions.boxes[..., 0])
    ranks = (noise - 2.0 * regions.is_positive).argsort().argsort()
    is_positive = regions.is_positive & (ranks < count // 2)
    is_valid = is_positive | (regions.is_valid & ~regions.is_positive)
    indices = (noise + 2.0 * is_valid + 2.0 * is_positive).topk(min(count, noise.shape[1])).indices
    image_indices = torch.arange(len(indices), device=indices.device)[:, None]
    columns = regions._replace(is_positive=is_positive, is_valid=is_valid)
    return MatchedRegions(*(column[image_indices, indices] for column in columns))
