"""Softmax cross-entropy, as in Faster R-CNN (Ren et al., NeurIPS 2015)."""

from torch import Tensor
from torch.nn.functional import pad

from leafspot.losses.stage import StageLoss


class SoftmaxLoss(StageLoss):
    """The mean cross-entropy over K classes and a background class, whose logit is fixed at 0.

    `logits` and `targets` are (B, N, K). A region's class is the one whose target is above 0.

    Examples:
        >>> SoftmaxLoss()(torch.zeros(1, 1, 2), torch.tensor([[[0.0, 0.8]]]))
        tensor(1.0986)
    """

    is_calibrated, requires_sampling = True, True

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        is_gt_class = pad(targets > 0, (0, 1))
        is_gt_class[..., -1] = (targets == 0).all(-1)
        losses = -pad(logits, (0, 1)).log_softmax(-1).where(is_gt_class, 0)
        return losses.sum() / is_gt_class.sum().clamp(min=1)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return pad(logits, (0, 1)).softmax(-1)[..., :-1]
