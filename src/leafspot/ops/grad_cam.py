"""Grad-CAM (Selvaraju et al., ICCV 2017), over several feature maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leafspot.ops.crops import resize_map


def compute_grad_cam(score: Tensor, feature_maps: Sequence[Tensor]) -> Tensor:
    """Return the attribution of `score` to (1, C, h, w) maps, in [0, 1] on the first map's grid.

    Gradients are not pooled. That changes nothing under mean pooling, and also credits the cells
    behind a pooled standard deviation. Centring removes the large offsets of transformers.
    """
    heatmap = feature_maps[0].new_zeros(feature_maps[0].shape[2:])
    gradients = torch.autograd.grad(score, list(feature_maps))
    for features, gradient in zip(feature_maps, gradients, strict=True):
        centred = (features - features.mean((2, 3), keepdim=True)).detach()
        attribution = (gradient * centred).sum(1)[0] * features[0, 0].numel()
        heatmap += resize_map(attribution - attribution.mean(), heatmap.shape)
    return heatmap.clamp(min=0) / heatmap.max().clamp(min=1e-12)
