"""The network that the detector and the leaf locator share: a backbone, a neck and an RPN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leafspot.losses.stage import StageLossFactory
from leafspot.models.checkpoint.verification import make_probe_image
from leafspot.nn.backbones import FeatureBackbone
from leafspot.nn.necks import FeaturePyramidNetwork
from leafspot.nn.rpn import AnchorSizes, RegionProposalNetwork
from leafspot.structures import ImageBatch

_BATCH_NORM_MOMENTUM = 0.02  # batches are small, so batch norm must average over many


def build_first_stage(
    backbone_name: str,
    *,
    pretrained: bool,
    freeze_stem: bool,
    strides: Sequence[int],
    anchor_sizes: AnchorSizes,
    anchor_ratios: Sequence[float],
    width: int,
    loss: StageLossFactory,
    patch_size: int | None = None,
) -> tuple[FeatureBackbone, FeaturePyramidNetwork, RegionProposalNetwork]:
    """Return the backbone, the neck and the RPN, each sized for the outputs of the previous one."""
    backbone = FeatureBackbone(backbone_name, pretrained, strides, patch_size=patch_size)
    if pretrained and freeze_stem:
        backbone.freeze_stem()
    neck = FeaturePyramidNetwork(backbone.channels, strides, width)
    rpn = RegionProposalNetwork(width, strides, anchor_sizes, anchor_ratios, loss=loss)
    for layer in (
        nn.ModuleList([backbone, neck, rpn]).to(memory_format=torch.channels_last).modules()
    ):
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            layer.momentum = _BATCH_NORM_MOMENTUM
            if all(parameter.requires_grad for parameter in layer.parameters()):
                layer.num_batches_tracked.zero_()  # type: ignore[union-attr]
    return backbone, neck, rpn


class Features(NamedTuple):
    levels: list[Tensor]  # the neck's outputs
    image_sizes: Tensor  # (B, 2), widths and heights before padding
    last_map: Tensor  # the backbone's deepest output


def extract_features(model: Any, images: Sequence[Tensor] | ImageBatch) -> Features:
    pixels, sizes = model.pad_images(images)
    feature_maps = model.backbone(pixels)
    return Features(model.neck(feature_maps, *pixels.shape[2:]), sizes, feature_maps[-1])


def compute_probe_outputs(model: Any) -> Any:
    """Return feature maps and detections of a fixed image, to compare `model` with its copy."""
    images = [make_probe_image(96, 128)]
    return extract_features(model, images).levels, model.detect(images)
