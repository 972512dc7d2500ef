import pytest
import torch
from helpers import SHALLOW

from leafspot import BoxPredictions, ImprovedFasterRCNN, PredictionBatch, load_model
from leafspot.nn.context import PhotoContext


def rescore(rust_cell_count, blight_cell_count):
    """Return the scores of a rust and a blight box, both 0.8 before, among 400 cells."""
    context, feature_map = PhotoContext(2, 2), torch.zeros(1, 2, 400, 1)
    # Normalised, a cell is (1, -1), (-1, 1) or (0, 0): its logit for a class is 8, -32 or -12.
    context.linear.weight.data, context.linear.bias.data[:] = 20 * torch.eye(2), -12
    feature_map[0, 0, :rust_cell_count] = feature_map[0, 1, 400 - blight_cell_count :] = 1
    boxes = BoxPredictions(torch.zeros(2, 4), torch.full([2], 0.8), torch.arange(2))
    return (
        context.rescore(feature_map, PredictionBatch.from_predictions([boxes])).scores[0].tolist()
    )


def test_an_absent_class_is_suppressed_but_one_lesion_of_a_second_disease_is_not():
    absent_probability = 1 / (1 + torch.e**12 / 100)
    assert rescore(300, 0) == pytest.approx([0.8, 0.8 * absent_probability**0.5], rel=1e-3)
    assert rescore(300, 1) == pytest.approx([0.8, 0.8], rel=1e-3)


def test_context_follows_its_classes_and_its_removal_is_saved():
    model = ImprovedFasterRCNN(["blight", "rust"], **SHALLOW, width=16, hidden=16)
    weight = model.with_classes(["rust", "aphid", "blight"]).context.linear.weight
    assert torch.equal(weight[[2, 0]], model.context.linear.weight)
    model.photo_context = False
    model.save("model.ckpt")
    assert load_model("model.ckpt").context is None
