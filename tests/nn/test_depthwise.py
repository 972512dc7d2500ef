import copy

import pytest
import torch
from torch import nn

from leafspot.nn.depthwise import DepthwiseConv2d, optimise_depthwise_convolutions


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(5, 1, 2), (7, 1, 0), ((3, 9), 1, (1, 4)), (3, 2, 1), (5, 2, 2)],
)
@pytest.mark.parametrize("is_mixed_precision", [False, True])
def test_outputs_and_gradients_match_conv2d(kernel, stride, padding, is_mixed_precision):
    reference = nn.Conv2d(6, 6, kernel, stride, padding, groups=6)
    optimise_depthwise_convolutions(optimised := copy.deepcopy(reference))
    assert isinstance(optimised, DepthwiseConv2d)
    features, results = torch.randn(2, 6, 11, 14, requires_grad=True), []
    for layer in (reference, optimised):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed_precision):
            output = layer(features).float()
        gradients = torch.autograd.grad(output.square().mean(), [features, *layer.parameters()])
        results.append((output, *gradients))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < (0.02 if is_mixed_precision else 1e-5) * expected.norm()
