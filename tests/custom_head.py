"""A head as a user would define it, in a module that a fresh process can import alone."""

from leafspot import CenterLossHead


class TemperatureHead(CenterLossHead):
    def __init__(self, in_features, num_classes, temperature=2.0):
        super().__init__(in_features, num_classes)
        self.temperature = temperature

    def forward(self, features):
        return super().forward(features) / self.temperature
