"""Depthwise convolutions whose backward pass is fast on a CPU.

oneDNN has fast gradients only for kernels up to 3 wide and, in bfloat16, without a stride. Its
fallbacks are 20 to 100 times slower, and would take half of a MobileNet's training step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.nn.grad import conv2d_weight

_MAX_FAST_WIDTH = 3


def optimise_depthwise_convolutions(network: nn.Module) -> None:
    """Convert the slow layers in place. Weights, outputs and gradients are unchanged."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and 1 < layer.groups == layer.in_channels == layer.out_channels:
            is_supported = layer.dilation == (1, 1) and layer.padding_mode == "zeros"
            is_slow = layer.kernel_size[1] > _MAX_FAST_WIDTH or layer.stride != (1, 1)
            if is_supported and is_slow and not isinstance(layer.padding, str):
                layer.__class__ = DepthwiseConv2d


class DepthwiseConv2d(nn.Conv2d):
    """A depthwise `nn.Conv2d` with a custom backward pass on the CPU."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (input.is_cpu and torch.is_grad_enabled() and weight.requires_grad):
            return super()._conv_forward(input, weight, bias)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        output = _DepthwiseFunction.apply(
            input.to(dtype), weight.to(dtype), self.stride, self.padding
        )
        return output if bias is None else output + bias.to(dtype)[:, None, None]


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.stride, ctx.padding = stride, padding
        return conv2d(features, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), stride, padding = ctx.saved_tensors, ctx.stride, ctx.padding
        groups, full_dtype = len(weight), torch.promote_types(weight.dtype, torch.float32)
        dtype = weight.dtype if stride == (1, 1) else full_dtype
        gradient, features, weight = (
            tensor.to(dtype, memory_format=torch.channels_last)
            for tensor in (gradient, features, weight)
        )
        input_gradient = None
        if ctx.needs_input_grad[0]:  # `conv2d_input` would convert to and from channels-first
            settings = (stride, padding, (1, 1), False, (0, 0), groups, (True, False, False))
            input_gradient, _, _ = torch.ops.aten.convolution_backward(
                gradient, features, weight, None, *settings
            )
        weight_gradient = _compute_weight_gradient(features, weight, gradient, stride, padding)
        return input_gradient, weight_gradient, None, None


def _compute_weight_gradient(
    features: Tensor, weight: Tensor, gradient: Tensor, stride: Any, padding: Any
) -> Tensor:
    """Compute the gradient in strips of kernel columns, each narrow enough for oneDNN."""
    if weight.shape[3] <= _MAX_FAST_WIDTH:
        return conv2d_weight(features, weight.shape, gradient, stride, padding, 1, len(weight))
    padded = pad(features, (padding[1], padding[1], padding[0], padding[0]))
    strips, span = [], (gradient.shape[3] - 1) * stride[1]
    for index, strip in enumerate(weight.split(_MAX_FAST_WIDTH, 3)):
        window = padded.narrow(3, index * _MAX_FAST_WIDTH, span + strip.shape[3])
        window = window.contiguous(memory_format=torch.channels_last)
        strips.append(conv2d_weight(window, strip.shape, gradient, stride, groups=len(weight)))
    return torch.cat(strips, 3)
