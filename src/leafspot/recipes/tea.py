"""Faster R-CNN with a feature pyramid, small anchors and Rank & Sort loss, for tea diseases."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from leafspot import ImprovedFasterRCNN, VOCDataModule
from leafspot.data.datasets.augmentation import import_albumentations
from leafspot.recipes.base import Directory, Overrides, Recipe


class TeaDetector(ImprovedFasterRCNN):
    """The model of `tea_detector`: `ImprovedFasterRCNN`, trained by Adam.

    Attributes:
        decay: The learning rate is divided by `1 + decay * epoch`.
    """

    decay = 0.02

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(
            self.parameters(), self.learning_rate, (0.9, 0.999), weight_decay=self.weight_decay
        )
        return [optimizer], [LambdaLR(optimizer, lambda epoch: 1 / (1 + self.decay * epoch))]


def tea_detector(root: Directory, *, data: Overrides = None, **model_arguments: Any) -> Recipe:
    """Build Faster R-CNN on ResNet-50, with P2 to P6, 18 anchors from 4 px, and Rank & Sort loss.

    Args:
        root: A PASCAL VOC directory.
        data: Overrides arguments of `VOCDataModule`.
        **model_arguments: Override arguments of `ImprovedFasterRCNN`.

    Returns:
        A recipe whose model is a `TeaDetector`.

    Raises:
        DataError: If `root` is not a valid dataset.

    Examples:
        >>> small = {"backbone": "mobilenetv3_small_050", "pretrained": False}
        >>> recipe = leafspot.recipes.tea_detector(root, **small, width=16, hidden=16)
        >>> recipe.data.batch_size
        16
    """
    data_defaults: dict[str, Any] = {
        "image_size": 800,
        "window": 800,
        "crop": 800,
        "zoom": 1,
        "augment": [import_albumentations().HorizontalFlip()],
        "split": (0.8, 0.1, 0.1),
        "batch_size": 16,
    }
    model_defaults: dict[str, Any] = {
        "backbone": "resnet50.a1_in1k",
        "strides": (4, 8, 16, 32, 64),
        "anchor_sizes": [[4, 8], [16], [32], [64], [128]],
        "loss": "rank_sort",
        "pool_size": 7,
        "width": 256,
        "hidden": 1024,
        "proposal_share": 0,
        "photo_context": False,
        "learning_rate": 0.001,  # the published 0.01 degrades pretrained weights
        "weight_decay": 1e-4,
    }
    datamodule = VOCDataModule(root, **data_defaults | dict(data or {}))
    model = TeaDetector(datamodule.class_names, **model_defaults | model_arguments)
    return Recipe(model, datamodule, {"max_epochs": 100})
