"""RankSortLoss against a loop over the positives, on 1,000,000 logits with 2,000 positives."""

import argparse

import torch
from measurement import get_memory_mb, measure_seconds, print_metrics, reset_peak_memory

from leafspot import RankSortLoss


def compute_reference_loss(logits, targets, delta=0.5):
    """Return the loss and its gradient, by a loop over the positives."""
    is_positive, gradient = targets > 0, torch.zeros_like(logits)
    scores, ious = logits[is_positive], targets[is_positive]
    is_negative = (targets == 0) & (logits >= scores.min() - delta)
    negative_scores = logits[is_negative]
    positive_gradient = torch.zeros_like(scores)
    negative_gradient = torch.zeros_like(negative_scores)
    total_loss = 0
    for index, (score, iou) in enumerate(zip(scores, ious, strict=True)):
        positive_steps = ((scores - score) / (2 * delta) + 0.5).clamp(0, 1)
        negative_steps = ((negative_scores - score) / (2 * delta) + 0.5).clamp(0, 1)
        ordered_steps = positive_steps * (ious >= iou)
        misordered_steps = positive_steps * (ious < iou)
        false_positives = negative_steps.sum()
        ranking_error = false_positives / (positive_steps.sum() + false_positives)
        sorting_error = (
            positive_steps @ (1 - ious) / positive_steps.sum()
            - ordered_steps @ (1 - ious) / ordered_steps.sum()
        )
        total_loss += ranking_error + sorting_error
        positive_gradient[index] -= ranking_error + sorting_error
        if false_positives > 0:
            negative_gradient += negative_steps * (ranking_error / false_positives)
        if misordered_steps.sum() > 0:
            positive_gradient += misordered_steps * (sorting_error / misordered_steps.sum())
    gradient[is_positive], gradient[is_negative] = positive_gradient, negative_gradient
    return total_loss / len(scores), gradient / len(scores)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    logits, targets = torch.randn(1_000_000, requires_grad=True), torch.zeros(1_000_000)
    targets[torch.randperm(len(targets))[:2000]] = torch.rand(2000) * 0.9 + 0.1

    def compute_gradient():
        return torch.autograd.grad(RankSortLoss()(logits, targets), logits)[0]

    reset_peak_memory()
    initial_mb = get_memory_mb("VmRSS")
    gradient = compute_gradient()
    extra_mb = get_memory_mb() - initial_mb
    leafspot_seconds, results = measure_seconds(compute_gradient, 7), []
    loop_seconds = measure_seconds(
        lambda: results.append(compute_reference_loss(logits.detach(), targets)[1])
    )
    difference = float((gradient - results[0]).norm() / gradient.norm())
    print_metrics(
        "seconds",
        leafspot=leafspot_seconds,
        loop=loop_seconds,
        ratio=loop_seconds / leafspot_seconds,
        extra_mb=extra_mb,
        difference=difference,
    )


if __name__ == "__main__":
    main()
