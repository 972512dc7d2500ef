import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leafspot import RankSortLoss
from leafspot.losses.stage import Positives


def compute_reference_loss(s, y, delta):
    def compute_step(x):
        return min(max(x / (2 * delta) + 0.5, 0), 1) if delta else float(x >= 0)

    positives = [i for i in range(len(s)) if y[i] > 0]
    negatives = [k for k in range(len(s)) if y[k] == 0]
    value, gradient = 0.0, [0.0] * len(s)
    for i in positives:
        h = [compute_step(score - s[i]) for score in s]
        better = [j for j in positives if y[j] >= y[i]]
        worse = [j for j in positives if y[j] < y[i]]
        rank, false_positives = sum(h[j] for j in positives), sum(h[k] for k in negatives)
        ranking = false_positives / (rank + false_positives)
        sorting = sum(h[j] * (1 - y[j]) for j in positives) / rank
        sorting -= sum(h[j] * (1 - y[j]) for j in better) / sum(h[j] for j in better)
        value += ranking + sorting
        gradient[i] -= ranking + sorting
        for indices, error in ((negatives, ranking), (worse, sorting)):
            if total := sum(h[j] for j in indices):
                for j in indices:
                    gradient[j] += error * h[j] / total
    count = max(len(positives), 1)
    return value / count, torch.tensor(gradient, dtype=torch.float64) / count


def assert_matches_reference(logits, targets, delta, tolerance=1e-4):
    logits.requires_grad_()
    loss = RankSortLoss(delta)(logits, targets)
    (3 * loss).backward()
    value, gradient = compute_reference_loss(
        logits.flatten().tolist(), targets.flatten().tolist(), delta
    )
    assert loss.item() == pytest.approx(value, rel=1e-4, abs=1e-9)
    for mask in (targets > 0, targets == 0, targets < 0):
        expected, actual = 3 * gradient[mask.flatten()], logits.grad[mask].double()
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-9


@given(
    st.lists(
        st.tuples(st.integers(-12, 12), st.sampled_from([-1, 0, 0, 0, 0.25, 0.5, 0.9, 1])),
        max_size=30,
    ),
    st.sampled_from([0, 0.25, 0.5, 2]),
)
def test_matches_the_definition_with_ties_and_ignored_targets(pairs, delta):
    scores, targets = torch.tensor(pairs, dtype=torch.float32).reshape(-1, 2).T
    assert_matches_reference(scores / 4, targets, delta)


@pytest.mark.parametrize("offset", [0, 1000])
def test_matches_the_definition_with_hundreds_of_positives(offset):
    targets = torch.rand(50, 40) * (torch.rand(50, 40) < 0.2)
    assert_matches_reference(torch.randn(50, 40) * 2 + offset, targets, 0.5)


@pytest.mark.parametrize("targets", [[0.0, 0.0, 0.0], [0.3, 0.9, 0.6], [-1.0, -1.0, -1.0]])
def test_matches_the_definition_with_one_target_type(targets):
    assert_matches_reference(torch.tensor([0.2, 0.1, -0.1]), torch.tensor(targets), 0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_error_is_within_the_dtype_epsilon(dtype):
    targets = torch.rand(300) * (torch.rand(300) < 0.2)
    assert_matches_reference(
        torch.randn(300).to(dtype), targets, 0.5, tolerance=torch.finfo(dtype).eps
    )


def test_padded_positives_give_the_same_loss_and_gradient():
    logits = torch.randn(2, 30, 1, requires_grad=True)
    targets = (
        torch.rand(2, 30, 1) * (torch.rand(2, 30, 1) < 0.3)
        - (torch.arange(30) < 3).float()[:, None]
    )
    slots = torch.arange(50) % 30  # more slots than logits; the repeated ones are padding
    positive_targets = targets[:, slots, 0].clamp(min=0) * (torch.arange(50) < 30)
    positives = Positives(logits[:, slots, 0], positive_targets, torch.rand(2, 50))
    score_loss, box_loss = RankSortLoss().compute_terms(logits, targets, positives)
    score_loss.backward()
    value, gradient = compute_reference_loss(
        logits.flatten().tolist(), targets.flatten().tolist(), 0.5
    )
    assert [score_loss.item(), box_loss.item()] == pytest.approx([value, value], rel=1e-4)
    torch.testing.assert_close(logits.grad.flatten(), gradient.float())


def test_infinite_logits_give_a_finite_loss_and_nan_propagates():
    targets = torch.tensor([0.9, 0.0, 0.0])
    assert RankSortLoss()(torch.tensor([0, torch.inf, -torch.inf]), targets) == pytest.approx(2 / 3)
    assert RankSortLoss()(torch.tensor([0, torch.nan, 0]), targets).isnan()


def test_rejects_unequal_shapes():
    with pytest.raises(ValueError, match="same shape"):
        RankSortLoss()(torch.zeros(2, 3), torch.zeros(6))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's units")
def test_twenty_thousand_positives_fit_in_a_gigabyte():
    script = """
import resource, torch
from leafspot import RankSortLoss
logits, targets = torch.randn(200_000, requires_grad=True), torch.zeros(200_000)
targets[:20_000] = torch.rand(20_000) + 1e-3
initial_bytes = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
RankSortLoss()(logits, targets).backward()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - initial_bytes)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1e9
