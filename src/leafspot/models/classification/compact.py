"""A small classifier that needs no pretrained weights."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from leafspot.models.classification.base import ClassificationModel
from leafspot.nn.compact import CompactNetwork
from leafspot.nn.heads import ClassHead, HeadFactory, build_head


class CompactClassifier(ClassificationModel):
    """Three stages of convolution and pooling, a fully connected layer, and a head.

    Args:
        class_names: The diseases.
        kernel_size: The side length of every kernel.
        pooling: `"max"` or `"mean"`.
        head: A `ClassHead` subclass, or a `functools.partial` of one.
        factored: Use 1 x k and k x 1 kernels in place of each k x k one.
        widths: The channels of each stage.
        batch_norm: After each convolution. The input is normalised by batch in any case.
        hidden: Width of the fully connected layer, whose output the head receives.
        image_size: Photos are resized to this square.
        unsure_below: A diagnosis of lower probability is flagged.
        learning_rate: The peak learning rate of AdamW.
        weight_decay: Of AdamW.

    Examples:
        >>> model = leafspot.CompactClassifier(["blight", "rust"], widths=(8, 16))
        >>> model(torch.rand(4, 3, 64, 64)).shape
        torch.Size([4, 2])
    """

    backbone_lr_multiplier = 1.0

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        kernel_size: int = 5,
        pooling: Literal["max", "mean"] = "max",
        head: HeadFactory = ClassHead,
        factored: bool = False,
        widths: Sequence[int] = (32, 64, 128),
        batch_norm: bool = True,
        hidden: int = 128,
        image_size: int = 64,
        unsure_below: float = 0.7,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__(class_names, image_size, unsure_below, learning_rate, weight_decay)
        self.backbone: CompactNetwork = CompactNetwork(
            widths, kernel_size, pooling, factored, batch_norm
        )
        self.embedding = nn.Sequential(nn.Linear(widths[-1], hidden), nn.ReLU())
        self.head = build_head(head, hidden, len(self.class_names))
        self.to(memory_format=torch.channels_last)

    def pool(self, feature_maps: Sequence[Tensor]) -> Tensor:
        return self.backbone.pool(feature_maps[-1]).mean((2, 3))
