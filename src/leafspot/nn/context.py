"""The context of a region: which classes occur anywhere in its image.

Shapes: B images, K classes. A feature map is (B, in_features, h, w).
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm

from leafspot.errors import LeafspotError
from leafspot.nn.heads import ClassHead
from leafspot.structures import PredictionBatch, TargetBatch

_PRIOR_LOGIT = -4.5  # of a cell, so that an image's logit starts near 0
_LOSS_WEIGHT, _SCORE_EXPONENT = 0.25, 0.5


class PhotoContext(ClassHead):
    """Estimates for each class whether an image shows it, and scales that class's scores by it.

    An ambiguous lesion thus takes the class of a clear one. The cells' evidence adds up, and
    classes do not compete, so one clear lesion of a second disease suffices to keep that disease.
    """

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes)
        nn.init.normal_(self.linear.weight, std=0.01)
        nn.init.constant_(self.linear.bias, _PRIOR_LOGIT)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return logits (B, K)."""
        if feature_map.shape[1] != self.in_features:
            raise LeafspotError(
                f"The backbone's last map has {feature_map.shape[1]} channels, not the "
                f"{self.in_features} of the one that it replaced. Pass photo_context=False."
            )
        cells = layer_norm(
            feature_map.flatten(2).mT, [self.in_features]
        )  # for any backbone's scale
        return self.linear(cells).float().logsumexp(1)

    def compute_loss(self, feature_map: Tensor, targets: TargetBatch) -> Tensor:
        logits = self(feature_map)
        is_present = torch.zeros_like(logits).scatter_reduce_(
            1, targets.labels, targets.is_valid.float(), "amax"
        )
        return _LOSS_WEIGHT * binary_cross_entropy_with_logits(logits, is_present)

    def rescore(self, feature_map: Tensor, predictions: PredictionBatch) -> PredictionBatch:
        factors = self(feature_map).sigmoid() ** _SCORE_EXPONENT
        return predictions._replace(
            scores=predictions.scores * factors.gather(1, predictions.labels)
        )
