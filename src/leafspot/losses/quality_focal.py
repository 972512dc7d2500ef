"""Quality focal loss (Li et al., "Generalized Focal Loss", NeurIPS 2020)."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from leafspot.losses.stage import StageLoss


class QualityFocalLoss(StageLoss):
    """Trains each score towards its target IoU, with little weight on scores that are close.

    `logits` and `targets` are (B, N, K). The sum is divided by half the sum of the positive
    targets, which counts as at least 1 for each image.

    Examples:
        >>> QualityFocalLoss()(torch.zeros(1, 2, 1), torch.tensor([[[1.0], [-1.0]]]))
        tensor(0.3466)
    """

    is_calibrated = True

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        is_counted, targets = targets >= 0, targets.clamp(min=0)
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
        losses = losses * (logits.sigmoid() - targets).square() * is_counted
        return 2 * losses.sum() / targets.sum().clamp(min=len(logits))
