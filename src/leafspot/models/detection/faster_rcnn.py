"""The two-stage lesion detector."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from leafspot._utils.serialisation import serialise_value
from leafspot.losses.quality_focal import QualityFocalLoss
from leafspot.losses.rank_sort import RankSortLoss
from leafspot.losses.softmax import SoftmaxLoss
from leafspot.models.checkpoint.migration import has_format_1_weights
from leafspot.models.detection.base import DetectionModel, Images
from leafspot.models.detection.first_stage import (
    build_first_stage,
    compute_probe_outputs,
    extract_features,
)
from leafspot.models.relabelling import match_labels, resize_head
from leafspot.nn.backbones import FeatureBackbone
from leafspot.nn.context import PhotoContext
from leafspot.nn.heads import ClassHead, HeadFactory
from leafspot.nn.necks import FeaturePyramidNetwork
from leafspot.nn.roi_head import MIN_SCORE, RoIHead
from leafspot.nn.rpn import AnchorSizes
from leafspot.structures import BoxPredictions, TargetBatch

_MAX_PROPOSALS = 2000  # in one tile
_TRAINING_PROPOSALS = 128
_HIDDEN_LAYERS = ("neck.", "rpn.hidden.", "roi_head.box_head.")
_LOSSES = {"softmax": (QualityFocalLoss, SoftmaxLoss), "rank_sort": (RankSortLoss, RankSortLoss)}
_PRESETS: dict[str, dict[str, Any]] = {
    "fast": {
        "backbone": "mobilenetv4_conv_small.e2400_r224_in1k",
        "trim_backbone": True,
        "strides": (8, 16, 32),
        "width": 48,
        "proposals": 100,
    },
    "default": {
        "backbone": "mobilenetv3_large_100.ra_in1k",
        "trim_backbone": True,
        "strides": (8, 16, 32),
        "width": 64,
        "proposals": 300,
    },
    "accurate": {
        "backbone": "efficientnet_b0.ra_in1k",
        "strides": (4, 8, 16, 32),
        "width": 64,
        "proposals": 300,
    },
    "large": {
        "backbone": "vit_small_patch14_dinov2.lvd142m",
        "patch_size": 8,
        "strides": (8, 16, 32),
        "width": 128,
        "proposals": 300,
    },
}
_LARGE_BACKBONE_LR_MULTIPLIER = 0.03  # untuned; low to preserve a transformer's pretraining


def _resolve_preset(size: str, overrides: dict[str, Any]) -> dict[str, Any]:
    preset, backbone_defaults = _PRESETS[size], {"patch_size": None, "trim_backbone": False}
    if overrides.get("backbone", preset["backbone"]) != preset["backbone"]:
        preset = preset | backbone_defaults
    return backbone_defaults | preset | overrides


def _find_module[M: nn.Module](part: nn.Module, module_class: type[M]) -> M:
    """A subclass may have wrapped the built-in part in a module of its own."""
    return next(module for module in part.modules() if isinstance(module, module_class))


class ImprovedFasterRCNN(DetectionModel):
    """A Faster R-CNN for lesions and for CPUs: `backbone`, `neck`, `rpn`, `roi_head` and `nms`.

    Args:
        class_names: The diseases, without a background class.
        size: `"fast"`, `"default"`, `"accurate"` or, for a GPU, `"large"`: a preset that supplies
            the defaults of `backbone`, `strides`, `width` and `proposals` and, for its own
            backbone, of `patch_size` and `trim_backbone`.
        backbone: The name of any timm model that returns feature maps, or `"alexnet"`.
        patch_size: Resamples the patch embedding of a vision transformer to this stride.
        trim_backbone: Keep only the first block beyond stride 16 of a MobileNet or EfficientNet.
        pretrained: Initialise the backbone from its published weights.
        freeze_stem: Freeze a pretrained backbone's layers down to stride 4.
        head: A `ClassHead` subclass, or a `functools.partial` of one.
        loss: `"softmax"` or `"rank_sort"`.
        pyramid: False for a single feature map, at stride 16.
        strides: The neck's levels; `(4, 8, 16, 32, 64)` is P2 to P6.
        anchor_sizes: Side lengths in pixels at the model's scale. Each is assigned to the level
            with the nearest stride, unless there is one list for each level.
        anchor_ratios: Heights over widths.
        roi_pooling: `"align"` or `"max"`.
        pool_size: The side length of a pooled region.
        width: The channel count of the neck.
        hidden: The feature count of a region, which `head` receives.
        dropout: The dropout probability in the RoI head.
        proposals: The minimum number of proposals in a tile at prediction. Crowded tiles get more.
        sampled_regions: The regions of an image that the softmax loss samples in a step. Under
            either loss, up to half as many ground-truth boxes join the proposals.
        proposal_share: The exponent of the proposal's score in a detection's score, which is a
            weighted geometric mean of both stages' scores. With 0 it is the class probability.
        photo_context: Scale each score by the probability that its class occurs in the tile.
        nms_iou: The IoU above which two boxes of one class are the same lesion.
        score_threshold: Overrides the threshold that `fit` would otherwise estimate.
        learning_rate: The peak learning rate of AdamW.
        weight_decay: The weight decay of AdamW.

    Raises:
        ValueError: If `size`, `loss`, `roi_pooling` or `anchor_sizes` is invalid.
        LeafspotError: If `backbone` cannot be built, or a threshold lies outside [0, 1].

    Examples:
        >>> model = leafspot.ImprovedFasterRCNN(["rust"], backbone="test_resnet", pretrained=False)
        >>> target = {"boxes": torch.tensor([[8.0, 8, 40, 30]]), "labels": torch.tensor([0])}
        >>> list(model.losses([torch.rand(3, 64, 96)], [target]))
        ['proposal_score', 'proposal_box', 'region_score', 'region_box', 'penalty', 'context']
    """

    head_path = "roi_head.head"
    compute_probe_outputs = compute_probe_outputs

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        size: Literal["fast", "default", "accurate", "large"] = "default",
        backbone: str | None = None,
        patch_size: int | None = None,
        trim_backbone: bool | None = None,
        pretrained: bool = True,
        freeze_stem: bool = True,
        head: HeadFactory = ClassHead,
        loss: Literal["softmax", "rank_sort"] = "softmax",
        pyramid: bool = True,
        strides: Sequence[int] | None = None,
        anchor_sizes: AnchorSizes = (12, 24, 48, 96, 192),
        anchor_ratios: Sequence[float] = (0.5, 1, 2),
        roi_pooling: Literal["align", "max"] = "align",
        pool_size: int = 5,
        width: int | None = None,
        hidden: int = 256,
        dropout: float = 0.0,
        proposals: int | None = None,
        sampled_regions: int = 64,
        proposal_share: float = 0.5,
        photo_context: bool = True,
        nms_iou: float = 0.4,
        score_threshold: float | None = None,
        learning_rate: float = 1.5e-3,
        weight_decay: float = 0.05,
    ) -> None:
        if loss not in _LOSSES:
            raise ValueError(f'loss must be "softmax" or "rank_sort", not {loss!r}.')
        if size not in _PRESETS:
            raise ValueError(f"size must be one of {list(_PRESETS)}, not {size!r}.")
        overrides: dict[str, Any] = {
            "backbone": backbone,
            "patch_size": patch_size,
            "trim_backbone": trim_backbone,
            "strides": strides,
            "width": width,
            "proposals": proposals,
        }
        preset = _resolve_preset(size, {k: v for k, v in overrides.items() if v is not None})
        # A checkpoint must keep its architecture, even if a later release changes the presets.
        self._arguments |= {
            k: serialise_value(v) for k, v in preset.items() if k in self._arguments
        }
        super().__init__(
            class_names,
            nms_iou=nms_iou,
            score_threshold=score_threshold,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
        )
        if size == "large":
            self.backbone_lr_multiplier = _LARGE_BACKBONE_LR_MULTIPLIER
        rpn_loss, roi_loss = _LOSSES[loss]
        self.strides = sorted(preset["strides"] if pyramid else [16])
        self.backbone, self.neck, self.rpn = build_first_stage(
            preset["backbone"],
            pretrained=pretrained,
            freeze_stem=freeze_stem,
            strides=self.strides,
            anchor_sizes=anchor_sizes,
            anchor_ratios=anchor_ratios,
            width=preset["width"],
            loss=rpn_loss,
            patch_size=preset["patch_size"],
        )
        self.proposals, self.sampled_regions = preset["proposals"], sampled_regions
        self.roi_head = RoIHead(
            preset["width"],
            self.strides,
            len(self.class_names),
            head=head,
            hidden=hidden,
            roi_pooling=roi_pooling,
            pool_size=pool_size,
            dropout=dropout,
            proposal_share=proposal_share,
            loss=roi_loss,
        )
        self.context: PhotoContext | None = None
        self.trim_backbone, self.photo_context = preset["trim_backbone"], photo_context

    @property
    def trim_backbone(self) -> bool:
        """Whether the backbone is trimmed. After a change, the model needs training or weights."""
        return vars(self).get("trim_backbone", False)

    @trim_backbone.setter
    def trim_backbone(self, value: bool) -> None:
        if value != self.trim_backbone:
            backbone = _find_module(self.backbone, FeatureBackbone)
            backbone.set_trimmed(value)
            _find_module(self.neck, FeaturePyramidNetwork).resize_inputs(backbone.channels)
            self.context = self.context and self._build_context()
        vars(self)["trim_backbone"] = value  # where it is saved like any attribute

    @property
    def photo_context(self) -> bool:
        """Whether the model has a `context` module. Setting it adds or removes that module."""
        return self.context is not None

    @photo_context.setter
    def photo_context(self, value: bool) -> None:
        if value != self.photo_context:
            self.context = self._build_context() if value else None
        vars(self)["photo_context"] = value

    def _build_context(self) -> PhotoContext:
        channel_count = _find_module(self.backbone, FeatureBackbone).channels[-1]
        return PhotoContext(channel_count, len(self.class_names)).to(self.device)

    @property
    def head(self) -> ClassHead:  # type: ignore[override]
        """The RoI head's `ClassHead`. Assign an instance to replace it."""
        return self.roi_head.head

    def _relabel(self, class_names: list[str]) -> None:
        old_labels = match_labels(class_names, self.class_names)
        super()._relabel(class_names)
        if self.context:
            self.context = resize_head(self.context, len(class_names), old_labels).to(self.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if has_format_1_weights(state_dict, prefix):
            self.photo_context = self.trim_backbone = False  # format 1 had neither
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_hidden_weights(self) -> list[Tensor]:
        parameters = self.named_parameters()
        return [p for name, p in parameters if name.startswith(_HIDDEN_LAYERS) and p.ndim > 1]

    def _compute_losses(self, images: Images, targets: TargetBatch) -> dict[str, Tensor]:
        feature_maps, image_sizes, last_map = extract_features(self, images)
        outputs = self.rpn(feature_maps)
        count = max(_TRAINING_PROPOSALS, self.sampled_regions)
        proposals = self.rpn.propose_regions(outputs, image_sizes, count)
        roi_losses = self.roi_head.losses(feature_maps, proposals, targets, self.sampled_regions)
        losses = self.rpn.losses(outputs, targets) | roi_losses
        if self.context:
            losses["context"] = self.context.compute_loss(last_map, targets)
        return losses

    def detect(self, images: Images) -> list[BoxPredictions]:
        """Return the boxes of each (3, H, W) image at its given size, with no score threshold.

        Args:
            images: A (3, H, W) tensor for each image, uint8 or in [0, 1]; or an `ImageBatch`.
        """
        feature_maps, image_sizes, last_map = extract_features(self, images)
        # A score is the geometric mean of both stages' scores, so a proposal below the threshold's
        # square cannot pass. If they are calibrated, few pass from far below the threshold.
        threshold = self._fitted_threshold
        threshold *= 0.7 if self.rpn.loss.is_calibrated else threshold
        proposals = self.rpn.inference(
            self.rpn(feature_maps), image_sizes, self.proposals, _MAX_PROPOSALS, threshold
        )
        predictions = self.roi_head.inference(feature_maps, proposals, image_sizes)
        if self.context:
            predictions = self.context.rescore(last_map, predictions)
            predictions = predictions.restrict_rows(predictions.scores > MIN_SCORE)
        return self.nms(predictions, self.nms_iou).to_list()
