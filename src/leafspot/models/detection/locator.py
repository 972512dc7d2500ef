"""The single-stage leaf detector."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from leafspot.errors import LeafspotError
from leafspot.losses.quality_focal import QualityFocalLoss
from leafspot.models.detection.base import DetectionModel, Images
from leafspot.models.detection.first_stage import (
    build_first_stage,
    compute_probe_outputs,
    extract_features,
)
from leafspot.nn.rpn import AnchorSizes
from leafspot.ops.boxes import compute_box_areas, compute_intersection, compute_iou
from leafspot.structures import (
    BoxPredictions,
    Framing,
    TargetBatch,
    Task,
)

_CANDIDATE_COUNT = 100
_MIN_SCORE = 0.01
_VOTING_IOU = 0.7
_FRAGMENT_COVERAGE = 0.8  # of a box by a higher-scoring one, above which it is a leaf's fragment


class LeafLocator(DetectionModel):
    """Detects one box for each leaf in a photo, by descending score.

    It is a backbone, a neck and an RPN. Every training box counts as a leaf, whatever its class.

    Args:
        backbone: The name of any timm model that returns feature maps, or `"alexnet"`.
        pretrained: Initialise the backbone from its published weights.
        freeze_stem: Freeze a pretrained backbone's layers down to stride 4.
        strides: The neck's levels; a single stride means no pyramid.
        anchor_sizes: Side lengths in pixels at the model's scale.
        anchor_ratios: Heights over widths.
        width: The channel count of the neck.
        nms_iou: The IoU above which two boxes are the same leaf.
        score_threshold: Overrides the threshold that `fit` would otherwise estimate.
        learning_rate: The peak learning rate of AdamW.
        weight_decay: The weight decay of AdamW.

    Raises:
        LeafspotError: If `backbone` cannot be built, or a threshold lies outside [0, 1].

    Examples:
        >>> locator = leafspot.LeafLocator(backbone="test_resnet", pretrained=False).eval()
        >>> sorted(locator([torch.rand(3, 64, 96)])[0])
        ['boxes', 'labels', 'scores']
    """

    task, backbone_lr_multiplier = Task.LEAF_DETECTION, 0.2
    default_framing = Framing(256, 256)
    # Validation leaves may be pasted ones, which score higher than real leaves will.
    max_fitted_threshold = 0.3
    compute_probe_outputs = compute_probe_outputs

    def __init__(
        self,
        *,
        backbone: str = "mobilenetv3_large_100.ra_in1k",
        pretrained: bool = True,
        freeze_stem: bool = True,
        strides: Sequence[int] = (16, 32),
        anchor_sizes: AnchorSizes = (48, 96, 176),
        anchor_ratios: Sequence[float] = (0.5, 1, 2),
        width: int = 96,
        nms_iou: float = 0.4,
        score_threshold: float | None = None,
        learning_rate: float = 1.5e-3,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__(
            ["leaf"],
            nms_iou=nms_iou,
            score_threshold=score_threshold,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
        )
        self.strides = sorted(strides)
        self.backbone, self.neck, self.rpn = build_first_stage(
            backbone,
            pretrained=pretrained,
            freeze_stem=freeze_stem,
            strides=self.strides,
            anchor_sizes=anchor_sizes,
            anchor_ratios=anchor_ratios,
            width=width,
            loss=QualityFocalLoss,
        )

    def make_label_map(self, class_names: Sequence[str]) -> list[int]:
        return [0] * len(class_names)

    def map_to_model_labels(self, labels: Tensor, split: str) -> Tensor:
        return torch.zeros_like(labels).long()

    def with_classes(self, class_names: list[str]) -> Self:
        """Raise `LeafspotError`, as a locator's only class is `"leaf"`."""
        raise LeafspotError(
            f"A LeafLocator has one class, and cannot take class_names={class_names}. "
            "Call trainer.fit on it directly."
        )

    def _compute_losses(self, images: Images, targets: TargetBatch) -> dict[str, Tensor]:
        return self.rpn.losses(self.rpn(extract_features(self, images).levels), targets)

    def detect(self, images: Images) -> list[BoxPredictions]:
        """Return the leaves of each (3, H, W) image at its given size, with no score threshold.

        Args:
            images: A (3, H, W) tensor for each image, uint8 or in [0, 1]; or an `ImageBatch`.
        """
        feature_maps, image_sizes, _ = extract_features(self, images)
        outputs = self.rpn(feature_maps)
        outputs.check_finite()
        candidates = self.rpn.decode_top_anchors(outputs, image_sizes, _CANDIDATE_COUNT)
        candidates = candidates.restrict_rows(candidates.scores > _MIN_SCORE)
        leaves = self.nms(candidates, self.nms_iou)

        # Box voting: each box becomes the weighted mean of the candidates that overlap it.
        is_voter = compute_iou(leaves.boxes[:, :, None], candidates.boxes[:, None]) >= _VOTING_IOU
        votes = candidates.scores.square() * candidates.is_valid
        weights = (is_voter * votes[:, None])[..., None]
        boxes = (weights * candidates.boxes[:, None]).sum(2) / weights.sum(2)

        intersections = compute_intersection(boxes[:, :, None], boxes[:, None])
        is_covered = intersections / compute_box_areas(boxes)[..., None] > _FRAGMENT_COVERAGE
        is_fragment = (is_covered & leaves.is_valid[:, None]).tril(-1).any(2)
        return leaves._replace(boxes=boxes).restrict_rows(~is_fragment).to_list()
