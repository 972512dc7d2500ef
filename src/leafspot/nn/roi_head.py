"""The RoI head: a class and a refined box for each proposal.

Shapes: B images padded to H × W pixels, N padded regions and G padded ground-truth boxes in an
image, R regions in the whole batch, K classes. Feature maps are (B, in_channels, H / stride,
W / stride), one for each stride. `image_sizes` is (B, 2): widths and heights before padding.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from leafspot.losses.giou import GIoULoss
from leafspot.losses.softmax import SoftmaxLoss
from leafspot.losses.stage import BoxLossFactory, Positives, StageLossFactory
from leafspot.nn.heads import ClassHead, HeadFactory, build_head, run_head_hooks
from leafspot.ops.boxes import clip_boxes, compute_box_areas, compute_box_sizes, decode_boxes
from leafspot.ops.checks import check_finite
from leafspot.ops.constants import make_constant
from leafspot.ops.region_sampling import match_regions, sample_regions
from leafspot.ops.roi_pooling import roi_align, roi_max_pool
from leafspot.structures import PredictionBatch, TargetBatch

MIN_SCORE = 0.01
_DELTA_SCALE = 0.2  # proposals need only small corrections


class RegionOutputs(NamedTuple):
    """What `RoIHead.forward` predicts for every region.

    Attributes:
        features: (R, hidden), the input of the class head.
        logits: (R, K).
        boxes: (R, 4), refined.
    """

    features: Tensor
    logits: Tensor
    boxes: Tensor


class RoIHead(nn.Module):
    """RoI pooling, two fully connected layers, a class head, and one refined box for all classes.

    Args:
        in_channels: The channel count of every feature map.
        strides: The stride of each feature map, in ascending order.
        num_classes: K, without a background class.
        head: A `ClassHead` subclass, or a `functools.partial` of one.
        hidden: The feature count of a region, which the class head receives.
        roi_pooling: `"align"` or `"max"`.
        pool_size: The side length of a pooled region.
        dropout: The probability, after each fully connected layer.
        proposal_share: The exponent of the proposal's score in a detection's score, which is a
            weighted geometric mean of both stages' scores.
        loss: The class of the classification loss.
        box_loss: The class of the box loss.

    Raises:
        ValueError: If `roi_pooling` is neither of its two values.

    Examples:
        >>> roi_head = RoIHead(16, [8], num_classes=3)
        >>> boxes = torch.tensor([[4.0, 4, 40, 30]])
        >>> roi_head([torch.rand(2, 16, 8, 12)], boxes, torch.tensor([1])).logits.shape
        torch.Size([1, 3])
    """

    def __init__(
        self,
        in_channels: int,
        strides: Sequence[int],
        num_classes: int,
        *,
        head: HeadFactory = ClassHead,
        hidden: int = 256,
        roi_pooling: Literal["align", "max"] = "align",
        pool_size: int = 5,
        dropout: float = 0.0,
        proposal_share: float = 0.5,
        loss: StageLossFactory = SoftmaxLoss,
        box_loss: BoxLossFactory = GIoULoss,
    ) -> None:
        super().__init__()
        if roi_pooling not in ("align", "max"):
            raise ValueError(f'roi_pooling must be "align" or "max", not {roi_pooling!r}.')
        self.strides, self.pooling, self.pool_size = strides, roi_pooling, pool_size
        self.proposal_share, self.loss, self.box_loss = proposal_share, loss(), box_loss()
        self.box_head = nn.Sequential(
            nn.Linear(in_channels * pool_size**2, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(hidden, hidden),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
        )
        self.head = build_head(head, hidden, num_classes)
        self.bbox_pred = nn.Linear(hidden, 4)
        nn.init.normal_(self.bbox_pred.weight, std=0.001)
        nn.init.zeros_(self.bbox_pred.bias)

    def forward(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, image_indices: Tensor
    ) -> RegionOutputs:
        """Classify and refine `boxes` (R, 4), each in the image that `image_indices` (R,) names.

        Args:
            feature_maps: The neck's outputs, (B, in_channels, H / stride, W / stride) each.
            boxes: `xyxy` in pixels of the padded images.
            image_indices: Indices into the batch.
        """
        # Pool from the level where one bin covers about one cell.
        bin_sizes = compute_box_areas(boxes).sqrt() / self.pool_size
        levels = (
            bin_sizes[:, None] * 2**0.5 > make_constant([*self.strides[1:], math.inf], boxes)
        ).sum(1)
        arguments = (feature_maps, self.strides, boxes, image_indices, levels, self.pool_size)
        if self.pooling == "max":
            pooled = roi_max_pool(*arguments)
        else:
            pooled = roi_align(*arguments, sampling_ratio=1 if len(feature_maps) > 1 else 2)
        features = self.box_head(pooled.flatten(1).to(feature_maps[0].dtype))
        refined_boxes = decode_boxes(self.bbox_pred(features).float() * _DELTA_SCALE, boxes)
        return RegionOutputs(features, self.head(features).float(), refined_boxes)

    def losses(
        self,
        feature_maps: Sequence[Tensor],
        proposals: PredictionBatch,
        targets: TargetBatch,
        sample_count: int,
    ) -> dict[str, Tensor]:
        """Compute the training losses with fixed shapes, and update the class head's state.

        Args:
            feature_maps: The neck's outputs.
            proposals: From `RegionProposalNetwork.propose_regions`.
            targets: Up to `sample_count / 2` of an image's boxes join its proposals.
            sample_count: The regions of an image that a loss which requires sampling takes.

        Returns:
            The scalar terms `"region_score"`, `"region_box"` and `"penalty"`.
        """
        regions = match_regions(proposals, targets, max_gt_count=sample_count // 2)
        if self.loss.requires_sampling:
            regions = sample_regions(regions, sample_count)
        shape, device = regions.labels.shape, regions.labels.device
        image_indices = torch.arange(shape[0], device=device).repeat_interleave(shape[1])
        features, logits, boxes = self(feature_maps, regions.boxes.flatten(0, 1), image_indices)
        logits, labels = logits.unflatten(0, shape), regions.labels[..., None]

        positives = Positives.from_boxes(
            logits.gather(2, labels)[..., 0],
            boxes.unflatten(0, shape),
            regions.gt_boxes,
            regions.is_positive,
            self.box_loss,
        )
        score_targets = torch.zeros_like(logits).scatter_(2, labels, positives.targets[..., None])
        score_targets.masked_fill_(~regions.is_valid[..., None], -1)
        score_loss, box_loss = self.loss.compute_terms(logits, score_targets, positives)

        is_foreground = regions.is_positive.flatten()
        penalty = run_head_hooks(
            self.head, features, labels.flatten(), is_foreground, self.training
        )
        if self.loss.requires_sampling:  # a mean over all regions, as the loss is
            penalty = penalty * is_foreground.sum() / regions.is_valid.sum().clamp(min=1)
        return {"region_score": score_loss, "region_box": box_loss, "penalty": penalty}

    def inference(
        self, feature_maps: Sequence[Tensor], proposals: PredictionBatch, image_sizes: Tensor
    ) -> PredictionBatch:
        """Score every class of every proposal.

        Args:
            feature_maps: The neck's outputs.
            proposals: N for each image, from `RegionProposalNetwork.inference`.
            image_sizes: (B, 2).

        Returns:
            N × K clipped boxes for each image, before NMS. Scores up to 0.01 are invalid.

        Raises:
            LeafspotError: If the outputs hold NaN or infinity.
        """
        indices = proposals.is_valid.nonzero().unbind(1)  # so that padding costs no pooling
        _, logits, boxes = self(feature_maps, proposals.boxes[indices], indices[0])
        check_finite(logits.sum() + boxes.sum(), "the regions")
        scores = self.loss.compute_probabilities(logits) ** (1 - self.proposal_share)
        scores = scores * proposals.scores[indices][:, None] ** self.proposal_share

        class_count = logits.shape[1]
        scores = scores.new_zeros(*proposals.scores.shape, class_count).index_put(indices, scores)
        boxes = clip_boxes(proposals.boxes.index_put(indices, boxes), image_sizes)
        is_valid = (scores > MIN_SCORE) & (compute_box_sizes(boxes) > 0).all(2, keepdim=True)
        labels = torch.arange(class_count, device=scores.device).expand_as(scores)
        boxes = boxes[:, :, None].expand(-1, -1, class_count, -1)
        return PredictionBatch(
            *(column.flatten(1, 2) for column in (boxes, scores, labels, is_valid))
        )
