"""What a stage of a detector (the RPN or the RoI head) requires of its losses.

Shapes: B images, N anchors or regions in an image, K classes (1 in the RPN), and P slots for an
image's positives, of which some are padding.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from leafspot.ops.boxes import compute_iou

_MIN_QUALITY = 0.01  # a matched tiny lesion stays a positive even if its predicted box misses it
_BOX_WEIGHT = 2

# Builds a module that maps predicted and ground-truth boxes, both (..., 4), to losses (...).
type BoxLossFactory = Callable[[], nn.Module]
type StageLossFactory = Callable[[], StageLoss]


class Positives(NamedTuple):
    """The anchors or regions that are matched to ground-truth boxes. Each field is (B, P)."""

    logits: Tensor  # of the ground-truth class
    targets: Tensor  # the IoU of the predicted box, in (0, 1]; 0 for padding
    box_losses: Tensor

    @classmethod
    def from_boxes(
        cls, logits: Tensor, boxes: Tensor, gt_boxes: Tensor, is_valid: Tensor, box_loss: nn.Module
    ) -> Positives:
        """Compare predicted `boxes` with `gt_boxes`, both (B, P, 4), where `is_valid` is true."""
        # Padding becomes a unit box, so that no box loss divides by a side of zero.
        unit_box = torch.arange(4, device=boxes.device) // 2
        boxes, gt_boxes = (b.where(is_valid[..., None], unit_box) for b in (boxes, gt_boxes))
        targets = compute_iou(boxes.detach(), gt_boxes).clamp(min=_MIN_QUALITY) * is_valid
        return cls(logits, targets, box_loss(boxes, gt_boxes))

    def average_box_losses(self, weights: Tensor | float = 1.0) -> Tensor:
        """Return the weighted mean of `box_losses`, or 0 if every slot is padding."""
        weights = (self.targets > 0) * weights
        return (self.box_losses * weights).sum() / weights.sum().clamp(min=1e-12)


class StageLoss(nn.Module):
    """The base of the classification losses. A subclass defines `forward(logits, targets)`.

    Both arguments are (B, N, K), and the result is a scalar. A target in (0, 1] is a positive's
    IoU, 0 is a negative, and a target below 0 is ignored.

    Attributes:
        rpn_weight: The factor on both terms when this is the RPN's loss.
        is_calibrated: Whether `compute_probabilities` estimates the targets, beyond their order.
        requires_sampling: Whether the loss is a mean over regions, which needs a balanced sample
            of them. Otherwise it is normalised by the positives, and takes every proposal.
    """

    rpn_weight, is_calibrated, requires_sampling = 1.0, False, False

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return the scores, in [0, 1], that (..., K) `logits` stand for."""
        return logits.sigmoid()

    def compute_terms(
        self, logits: Tensor, targets: Tensor, positives: Positives
    ) -> tuple[Tensor, Tensor]:
        """Return the classification term and the box term, weighted against each other."""
        return self(logits, targets), _BOX_WEIGHT * positives.average_box_losses()
