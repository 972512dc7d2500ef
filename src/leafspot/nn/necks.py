"""Necks: from a backbone's feature maps to the levels that the RPN and the RoI head read.

Shapes: B images padded to H × W pixels, and one feature map for each stride, finest first.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate


class FeaturePyramidNetwork(nn.Module):
    """A top-down feature pyramid (Lin et al., CVPR 2017).

    With a single stride it is the neck of a detector without a pyramid.

    Args:
        in_channels: The channel count of each of the backbone's feature maps.
        strides: The stride of each output level, in ascending order.
        out_channels: The channel count of every output level.

    Examples:
        >>> neck = FeaturePyramidNetwork([24, 40], strides=[8, 16], out_channels=32)
        >>> levels = neck([torch.rand(2, 24, 8, 12), torch.rand(2, 40, 4, 6)], 64, 96)
        >>> [tuple(level.shape) for level in levels]
        [(2, 32, 8, 12), (2, 32, 4, 6)]
    """

    def __init__(
        self, in_channels: Sequence[int], strides: Sequence[int], out_channels: int
    ) -> None:
        super().__init__()
        self.strides = strides
        self.laterals = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels)
            )
            for channels in in_channels
        )
        self.outputs = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(inplace=True),
            )
            for _ in strides
        )

    def resize_inputs(self, in_channels: Sequence[int]) -> None:
        """Replace each lateral convolution whose feature map has a new channel count.

        Args:
            in_channels: As in the constructor.
        """
        laterals: Any = self.laterals
        for lateral, channels in zip(laterals, in_channels, strict=True):
            if (weight := lateral[0].weight).shape[1] != channels:
                layer = nn.Conv2d(channels, len(weight), 1, bias=False)
                lateral[0] = layer.to(weight).requires_grad_(weight.requires_grad)

    def forward(self, feature_maps: Sequence[Tensor], height: int, width: int) -> list[Tensor]:
        """Merge the feature maps, from the coarsest to the finest.

        Args:
            feature_maps: One (B, in_channels[i], h, w) tensor for each stride, of any h and w.
            height: H, a multiple of every stride.
            width: W, a multiple of every stride.

        Returns:
            One (B, out_channels, H / stride, W / stride) tensor for each stride.
        """
        levels: list[Tensor] = []
        for index in reversed(range(len(feature_maps))):
            size = (height // self.strides[index], width // self.strides[index])
            lateral = self.laterals[index](feature_maps[index])
            if lateral.shape[2:] != size:  # a transformer, unpadded convolutions, or stride 64
                lateral = interpolate(lateral, size, mode="bilinear")
            levels.insert(0, lateral + interpolate(levels[0], size) if levels else lateral)
        return [output(level) for output, level in zip(self.outputs, levels, strict=True)]
