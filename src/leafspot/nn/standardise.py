"""Standardisation of feature vectors by running statistics."""

import torch
from torch import Tensor, nn

_MAX_ROW_COUNT = 2000  # older rows decay, as a backbone's features drift in training


class Standardise(nn.Module):
    """Standardises (N, F) features by their running mean and variance.

    Unlike batch norm it uses the running statistics in training too, whatever the batch size.
    """

    mean: Tensor
    variance: Tensor
    rows: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("variance", torch.ones(feature_count))
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        if self.training:
            self._update_statistics(features.detach())
        # The floor keeps a feature that never varied in training from exploding later.
        median = self.variance.sort().values[(len(self.variance) - 1) // 2]
        floor = 1e-4 * (median + self.mean.square() + 1e-4)  # ONNX's optimiser would drop + 1e-8
        return (features - self.mean) * (self.variance + floor).rsqrt()

    def _update_statistics(self, features: Tensor) -> None:
        self.rows.clamp_(max=_MAX_ROW_COUNT).add_(len(features))
        weight = len(features) / self.rows
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        self.variance.lerp_(variance + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)
