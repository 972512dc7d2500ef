import copy

import pytest
import torch
from torch import nn

from leafspot.nn.backbones import FeatureBackbone


def make_backbone(name="test_efficientnet"):
    backbone = FeatureBackbone(name, False, (8, 16)).eval()
    for layer in backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.5, 1)
    return backbone


def assert_matches_timm(backbone):
    images = torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        expected = backbone.body(backbone.normalise(images))[backbone.out_indices[-1]]
        assert (backbone(images)[-1] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet", "mobilenetv4_conv_small_035"])
def test_folded_outputs_match_timm_with_fewer_batch_norm_calls(name, monkeypatch):
    assert_matches_timm(backbone := make_backbone(name))
    calls, batch_norm = [], torch.batch_norm
    monkeypatch.setattr(torch, "batch_norm", lambda *a: calls.append(1) or batch_norm(*a))
    with torch.no_grad():
        backbone(torch.rand(1, 3, 64, 64))
    assert len(calls) < sum(isinstance(m, nn.BatchNorm2d) for m in backbone.modules()) / 2


def test_folding_follows_edited_weights_replaced_layers_and_copies():
    assert_matches_timm(backbone := make_backbone())
    backbone.body.bn1.bias.data += 1
    assert_matches_timm(backbone)
    backbone.body.bn1 = nn.GroupNorm(1, backbone.body.bn1.num_features)
    assert_matches_timm(backbone)
    (copied := copy.deepcopy(backbone)).body.conv_stem.weight.data.normal_()
    assert_matches_timm(copied)


def test_a_hook_receives_the_convolutions_own_output():
    assert_matches_timm(backbone := make_backbone())
    outputs = []
    backbone.body.conv_stem.register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
    assert_matches_timm(backbone)
    torch.testing.assert_close(*outputs)
