import pytest
import torch

from leafspot import CenterLossHead, ClassHead
from leafspot.nn.heads import build_head
from leafspot.nn.standardise import Standardise

FEATURES = torch.tensor([[3.0, 0], [5, 6], [0, 4]])
LABELS = torch.tensor([0, 0, 1])


def make_head():
    head = CenterLossHead(2, 3)
    head.centers[:] = torch.tensor([[1.0, 0], [0, 0], [7, 7]])
    return head


def test_penalty_matches_a_worked_example():
    assert make_head().penalty(FEATURES, LABELS) == pytest.approx(0.02 * (4 + 52 + 16) / 2 / 3)


def test_update_follows_the_published_rule():
    head = make_head()
    head.update(FEATURES.bfloat16(), LABELS)
    # Class 0: (1, 0) - 0.5 * (-6, -6) / 3. Class 1: (0, 0) - 0.5 * (0, -4) / 2.
    assert head.centers.tolist() == [[2, 1], [0, 1], [7, 7]]
    assert head.centers.dtype == torch.float32
    assert "centers" not in dict(head.named_parameters())


def test_centres_are_unchanged_in_evaluation_and_without_rows():
    head = make_head()
    head.update(FEATURES[:0], LABELS[:0])
    head.eval().update(FEATURES, LABELS)
    assert torch.equal(head.centers, make_head().centers)
    assert head.penalty(FEATURES[:0], LABELS[:0]) == 0


def test_build_head_rejects_an_instance():
    with pytest.raises(TypeError, match="partial"):
        build_head(ClassHead(2, 3), 2, 3)


def test_standardise_tracks_the_mean_and_variance_of_all_batches():
    features, layer = torch.randn(100, 4) * 3 + 5, Standardise(4)
    for batch in features.split([1, 40, 59]):
        layer(batch)
    expected = (features - features.mean(0)) / features.std(0, correction=0)
    torch.testing.assert_close(layer.eval()(features), expected, atol=1e-3, rtol=0)
