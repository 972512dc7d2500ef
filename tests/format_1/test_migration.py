"""The keys of format 1 become those of the current format."""

from functools import partial
from pathlib import Path

import pytest
import torch

import leafspot
from leafspot.models.checkpoint.migration import migrate_config

MODEL_DIRECTORY = Path(__file__).parent / "models"


def test_state_dict_prefixes_are_migrated():
    saved = torch.load(MODEL_DIRECTORY / "detector.ckpt")["state_dict"]
    model = leafspot.load_model(MODEL_DIRECTORY / "detector.ckpt")
    model = type(model).from_config(model.get_config())
    model.load_state_dict(saved)
    actual = model.state_dict()
    assert len(actual) == len(saved) + 1  # fitted_state
    for old, new in {
        "pyramid.laterals.0.0.weight": "neck.laterals.0.0.weight",
        "proposal_stage.hidden.0.weight": "rpn.hidden.0.weight",
        "region_stage.embed.0.weight": "roi_head.box_head.0.weight",
        "region_stage.refine.weight": "roi_head.bbox_pred.weight",
        "region_stage.head.linear.weight": "roi_head.head.linear.weight",
    }.items():
        assert torch.equal(actual[new], saved[old])


def test_config_keys_are_migrated_in_every_stage():
    saved = torch.load(MODEL_DIRECTORY / "field.ckpt")["leafspot"]
    saved["stages"]["segmenter"] = {"foreign": "MySegmenter"}
    stages, expected = migrate_config(saved)["stages"], saved["stages"]["locator"]["learnt"]
    assert stages["locator"]["fitted_state"] == {
        "fit_fingerprints": expected["seen"],
        "fitted_threshold": expected["learnt_threshold"],
        "framing": expected["framing"],
    }
    with pytest.raises(leafspot.CheckpointError, match="segmenter was a MySegmenter"):
        leafspot.FieldDiagnoser.from_config(saved)


@pytest.mark.parametrize("size", ["fast", "default"])
def test_a_preset_takes_format_1_weights_with_their_whole_backbone(size):
    """The fixtures have other backbones, to stay small."""
    make_model = partial(leafspot.ImprovedFasterRCNN, ["rust"], size=size, pretrained=False)
    expected, model = make_model(trim_backbone=False, photo_context=False).eval(), make_model()
    model.eval().backbone.requires_grad_(False)
    assert model.size_bytes < 0.7 * expected.size_bytes
    weights = expected.state_dict().items()
    model.load_state_dict({key.replace("rpn.", "proposal_stage."): value for key, value in weights})
    model.save("model.ckpt")
    images = [torch.rand(3, 64, 96)]
    for actual in (model, leafspot.load_model("model.ckpt").eval()):
        torch.testing.assert_close(actual(images), expected(images))
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())
