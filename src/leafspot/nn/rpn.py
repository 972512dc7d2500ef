"""The region proposal network: class-agnostic boxes from a grid of anchors.

Shapes: B images padded to H × W pixels, A anchors and G padded ground-truth boxes in an image.
Feature maps are (B, in_channels, H / stride, W / stride), one for each stride. `image_sizes` is
(B, 2): each image's width and height before padding.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from leafspot.losses.giou import GIoULoss
from leafspot.losses.quality_focal import QualityFocalLoss
from leafspot.losses.stage import BoxLossFactory, Positives, StageLossFactory
from leafspot.nn.nms import NMS, apply_cluster_nms
from leafspot.ops.anchors import (
    AnchorLevel,
    assign_anchors,
    distribute_anchor_sizes,
    make_anchor_shapes,
)
from leafspot.ops.boxes import clip_boxes, compute_box_sizes, compute_coverage, decode_boxes
from leafspot.ops.checks import check_finite
from leafspot.structures import PredictionBatch, TargetBatch

type AnchorSizes = Sequence[float] | Sequence[Sequence[float]]

_PRIOR_SCORE = 0.01  # of every anchor before training
_NMS_IOU = 0.7
_CANDIDATES_PER_PROPOSAL = 3


class AnchorOutputs(NamedTuple):
    """What `RegionProposalNetwork.forward` predicts for every anchor.

    Attributes:
        logits: (B, A, 1).
        deltas: (B, A, 4): dx, dy, log dw and log dh, relative to the anchor.
        anchors: (A, 4), as `xyxy`.
        levels: The grids that the anchors lie on, in their order.
    """

    logits: Tensor
    deltas: Tensor
    anchors: Tensor
    levels: list[AnchorLevel]

    def check_finite(self) -> None:
        """Raise `LeafspotError` for a NaN, which would pass no threshold and read as healthy."""
        check_finite(self.logits.sum() + self.deltas.sum(), "the proposals")


class RegionProposalNetwork(nn.Module):
    """A region proposal network whose score estimates the IoU of its box.

    `forward` gives the outputs that the other methods take. `losses` and `propose_regions` serve
    training: their shapes are fixed, and they read no tensor value on the host.

    Args:
        in_channels: The channel count of every feature map.
        strides: The stride of each feature map, in ascending order.
        anchor_sizes: Side lengths in pixels, either flat or as one list for each stride.
        anchor_ratios: Heights over widths.
        loss: The class of the objectness loss.
        box_loss: The class of the box loss.

    Raises:
        ValueError: If `anchor_sizes` is empty, or has another number of lists than `strides`.

    Examples:
        >>> rpn = RegionProposalNetwork(16, [8], anchor_sizes=[24], anchor_ratios=[0.5, 1, 2])
        >>> outputs = rpn([torch.rand(2, 16, 8, 12)])
        >>> rpn.propose_regions(outputs, torch.tensor([[96, 64], [80, 50]]), 10).boxes.shape
        torch.Size([2, 10, 4])
    """

    def __init__(
        self,
        in_channels: int,
        strides: Sequence[int],
        anchor_sizes: AnchorSizes,
        anchor_ratios: Sequence[float],
        *,
        loss: StageLossFactory = QualityFocalLoss,
        box_loss: BoxLossFactory = GIoULoss,
    ) -> None:
        super().__init__()
        self.strides, self.loss, self.box_loss = strides, loss(), box_loss()
        self.anchor_shapes = {
            index: make_anchor_shapes(sizes, anchor_ratios)
            for index, sizes in enumerate(distribute_anchor_sizes(anchor_sizes, strides))
            if sizes
        }
        self.hidden = nn.Sequential(
            nn.Conv2d(in_channels, in_channels, 3, padding=1), nn.ReLU(inplace=True)
        )
        self.predictors = nn.ModuleList(
            _build_predictor(in_channels, len(shapes)) for shapes in self.anchor_shapes.values()
        )

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """Move the anchors with the weights. As buffers, they would be rounded to 16 bits too."""
        super()._apply(fn, recurse)
        device = next(self.parameters()).device
        self.anchor_shapes = {i: shapes.to(device) for i, shapes in self.anchor_shapes.items()}
        return self

    def forward(self, feature_maps: Sequence[Tensor]) -> AnchorOutputs:
        """Predict a logit and box deltas for every anchor of `feature_maps`."""
        outputs, levels = [], []
        for (index, shapes), predictor in zip(
            self.anchor_shapes.items(), self.predictors, strict=True
        ):
            output = predictor(self.hidden(feature_maps[index]))
            outputs.append(output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, 5))
            levels.append(
                AnchorLevel(shapes.to(output.device), self.strides[index], *output.shape[2:])
            )
        logits, deltas = torch.cat(outputs, dim=1).float().split([1, 4], dim=2)
        anchors = torch.cat([level.make_boxes() for level in levels])
        return AnchorOutputs(logits.contiguous(), deltas, anchors, levels)

    def losses(self, outputs: AnchorOutputs, targets: TargetBatch) -> dict[str, Tensor]:
        """Return the scalar terms `"proposal_score"` and `"proposal_box"`.

        Args:
            outputs: The result of `forward`.
            targets: The ground truth of the same B images.
        """
        logits, deltas, anchors, levels = outputs
        choices, is_positive = assign_anchors(levels, targets.boxes, targets.is_valid)
        indices = choices.flatten(1)
        positives = Positives.from_boxes(
            logits[..., 0].gather(1, indices),
            decode_boxes(deltas.take_along_dim(indices[..., None], 1), anchors[indices]),
            targets.boxes.repeat_interleave(choices.shape[2], dim=1),
            is_positive.flatten(1),
            self.box_loss,
        )
        # Ignored anchors are -1 and negatives 0. A positive's IoU replaces either.
        score_targets = -compute_coverage(anchors, targets.ignored_boxes).gt_(0.5)
        ious = positives.targets.where(is_positive.flatten(1), -1)
        score_targets.scatter_reduce_(1, indices, ious, "amax")
        score_loss, box_loss = self.loss.compute_terms(logits, score_targets[..., None], positives)
        weight = self.loss.rpn_weight
        return {"proposal_score": weight * score_loss, "proposal_box": weight * box_loss}

    def propose_regions(
        self, outputs: AnchorOutputs, image_sizes: Tensor, count: int
    ) -> PredictionBatch:
        """Return `count` proposals for each image, best first, to train an RoI head on.

        Args:
            outputs: The result of `forward`.
            image_sizes: (B, 2), widths and heights before padding.
            count: The padded number of proposals.
        """
        candidates = self.decode_top_anchors(outputs, image_sizes, _CANDIDATES_PER_PROPOSAL * count)
        return apply_cluster_nms(candidates, _NMS_IOU).compact_rows(count)

    def inference(
        self,
        outputs: AnchorOutputs,
        image_sizes: Tensor,
        min_count: int,
        max_count: int,
        score_threshold: float,
    ) -> PredictionBatch:
        """Return proposals to detect in: more for a crowded image, and few for a sparse one.

        Args:
            outputs: The result of `forward`.
            image_sizes: (B, 2).
            min_count: An image keeps this many proposals after NMS, whatever their scores.
            max_count: It keeps up to this many if they score above `score_threshold`.
            score_threshold: In [0, 1].

        Returns:
            The proposals, best first, padded to the largest count in the batch.

        Raises:
            LeafspotError: If `outputs` holds NaN or infinity.
        """
        outputs.check_finite()
        max_count = max(min_count, max_count)
        counts = (self.loss.compute_probabilities(outputs.logits) > score_threshold).sum(1)
        counts = counts.clamp(
            _CANDIDATES_PER_PROPOSAL * min_count, 2 * _CANDIDATES_PER_PROPOSAL * max_count
        )
        count: Any = counts.max().clamp(max=outputs.logits.shape[1]).item()
        candidates = self.decode_top_anchors(outputs, image_sizes, count)
        is_candidate = torch.ones_like(candidates.labels).cumsum(1) <= counts
        proposals = NMS()(candidates.restrict_rows(is_candidate), _NMS_IOU)
        limits = torch.where(proposals.scores > score_threshold, max_count, min_count)
        proposals = proposals.restrict_rows(proposals.is_valid.cumsum(1) <= limits)
        return proposals.compact_rows(proposals.is_valid.sum(1).max().item())

    @torch.no_grad()
    def decode_top_anchors(
        self, outputs: AnchorOutputs, image_sizes: Tensor, count: int
    ) -> PredictionBatch:
        """Return the clipped boxes of each image's best `count` anchors, best first, before NMS.

        Args:
            outputs: The result of `forward`.
            image_sizes: (B, 2), widths and heights before padding.
            count: The maximum number of boxes for each image.
        """
        scores = self.loss.compute_probabilities(outputs.logits)[..., 0]
        scores, indices = scores.topk(torch.sym_min(count, scores.shape[1]))
        deltas = outputs.deltas.gather(1, indices[..., None].expand(-1, -1, 4))
        boxes = clip_boxes(decode_boxes(deltas, outputs.anchors[indices]), image_sizes)
        is_visible = (compute_box_sizes(boxes) >= 1).all(2)
        return PredictionBatch(boxes, scores, torch.zeros_like(indices), is_visible)


def _build_predictor(in_channels: int, anchor_count: int) -> nn.Conv2d:
    """Build the layer that gives one logit, then four deltas, for each anchor of a cell."""
    layer = nn.Conv2d(in_channels, anchor_count * 5, 1)
    nn.init.normal_(layer.weight, std=0.01)
    prior_logit = -math.log(1 / _PRIOR_SCORE - 1)
    layer.bias = nn.Parameter(torch.tensor([prior_logit, 0, 0, 0, 0] * anchor_count))
    return layer
