"""Fold batch norm into the preceding convolution, which saves one pass over each feature map.

The folded weights are computed in every call, so that they can never be out of date.
"""

import copy
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d, ConvNormAct
from timm.models import _efficientnet_blocks, efficientnet, mobilenetv3, resnet
from torch import Tensor, nn

from leafspot.nn.inspection import are_library_modules

# In these timm modules, a convolution's output goes only to the batch norm declared after it.
_FOLDABLE_CLASSES = (
    ConvNormAct,
    _efficientnet_blocks.ConvBnAct,
    _efficientnet_blocks.DepthwiseSeparableConv,
    _efficientnet_blocks.EdgeResidual,
    _efficientnet_blocks.InvertedResidual,
    efficientnet.EfficientNetFeatures,
    mobilenetv3.MobileNetV3Features,
    resnet.BasicBlock,
    resnet.Bottleneck,
)


class FoldedView:
    """Provides a view of a network that shares its weights, and folds its frozen batch norms."""

    def __init__(self) -> None:
        self._cached: tuple[list[nn.Module], nn.Module] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FoldedView, ()

    def get_view(self, network: nn.Module) -> nn.Module:
        """Return the view, or `network` itself if it has hooks or a user's layers."""
        modules = list(network.modules())
        if not are_library_modules(modules) or getattr(network, "grad_checkpointing", False):
            return network
        cached = self._cached
        if cached is None or cached[0] != modules:
            self._cached = cached = modules, _make_view(network)
        return cached[1]


def _make_view(module: nn.Module) -> nn.Module:
    """Copy the modules that contain a foldable pair. They keep their parameters and attributes."""
    children: dict[str, Any] = {
        name: child if child is None else _make_view(child)
        for name, child in module._modules.items()
    }
    if type(module) in _FOLDABLE_CLASSES:
        for (name, convolution), (norm_name, norm) in pairwise(list(children.items())):
            is_convolution = getattr(type(convolution), "forward", None) is nn.Conv2d.forward
            is_norm = type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
            if is_convolution and is_norm and norm.affine and norm.track_running_stats:
                children |= {name: _ConvNorm(convolution, norm), norm_name: nn.Identity()}
    if children == module._modules:
        return module
    view = copy.copy(module)
    view._modules = children
    return view


class _ConvNorm(nn.Module):
    def __init__(self, convolution: Any, norm: Any) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, norm

    def forward(self, features: Tensor) -> Tensor:
        convolution, norm = self.convolution, self.norm
        if norm.training or (torch.is_grad_enabled() and convolution.weight.requires_grad):
            return norm(convolution(features))
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt_()
        mean = (
            norm.running_mean if convolution.bias is None else norm.running_mean - convolution.bias
        )
        weight, bias = (
            convolution.weight * scale.view(-1, 1, 1, 1),
            norm.bias.addcmul(mean, scale, value=-1),
        )
        features = convolution._conv_forward(features, weight, bias)
        return norm.act(norm.drop(features)) if isinstance(norm, BatchNormAct2d) else features
