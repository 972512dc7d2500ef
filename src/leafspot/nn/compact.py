"""The small convolutional network that trains from scratch."""

from collections.abc import Sequence

from torch import Tensor, nn


class CompactNetwork(nn.Module):
    """Stages of a stride-2 convolution, ReLU and pooling. Returns the maps before pooling."""

    def __init__(
        self,
        widths: Sequence[int],
        kernel_size: int,
        pooling: str,
        factored: bool,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        if pooling not in ("max", "mean"):
            raise ValueError(f'pooling must be "max" or "mean", not {pooling!r}.')
        self.normalise = nn.BatchNorm2d(3)
        self.pool = (nn.MaxPool2d if pooling == "max" else nn.AvgPool2d)(2, ceil_mode=True)
        self.stages = nn.ModuleList(
            nn.Sequential(
                *_build_convolutions(in_channels, out_channels, kernel_size, factored),
                nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity(),
                nn.ReLU(),
            )
            for in_channels, out_channels in zip([3, *widths], widths, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [self.stages[0](self.normalise(images))]
        for stage in self.stages[1:]:
            feature_maps.append(stage(self.pool(feature_maps[-1])))
        return feature_maps


def _build_convolutions(
    in_channels: int, out_channels: int, kernel_size: int, factored: bool
) -> list[nn.Module]:
    if not factored:
        return [
            nn.Conv2d(in_channels, out_channels, kernel_size, stride=2, padding=kernel_size // 2)
        ]
    return [
        nn.Conv2d(
            in_channels,
            out_channels,
            (1, kernel_size),
            stride=(1, 2),
            padding=(0, kernel_size // 2),
        ),
        nn.Conv2d(
            out_channels,
            out_channels,
            (kernel_size, 1),
            stride=(2, 1),
            padding=(kernel_size // 2, 0),
        ),
    ]
