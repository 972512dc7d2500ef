"""Faster R-CNN with batch norm and center loss, for maize diseases in the field."""

from typing import Any

from torch.optim.lr_scheduler import ExponentialLR

from leafspot import CenterLossHead, ImprovedFasterRCNN, VOCDataModule
from leafspot.data.datasets.augmentation import import_albumentations
from leafspot.recipes.base import Directory, Overrides, Recipe, make_sgd_optimizer


class MaizeDetector(ImprovedFasterRCNN):
    """The model of `maize_detector`: `ImprovedFasterRCNN`, trained by SGD with momentum 0.9.

    Attributes:
        decay: The factor by which the learning rate falls in `decay_steps` steps.
        decay_steps: See `decay`.
    """

    decay, decay_steps = 0.96, 100

    def configure_optimizers(self) -> Any:
        optimizer = make_sgd_optimizer(self, momentum=0.9)
        scheduler = ExponentialLR(optimizer, self.decay ** (1 / self.decay_steps))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def maize_detector(root: Directory, *, data: Overrides = None, **model_arguments: Any) -> Recipe:
    """Build Faster R-CNN on one VGG16 feature map, with RoI max pooling and center loss.

    Args:
        root: A PASCAL VOC directory.
        data: Overrides arguments of `VOCDataModule`.
        **model_arguments: Override arguments of `ImprovedFasterRCNN`.

    Returns:
        A recipe whose model is a `MaizeDetector`.

    Raises:
        DataError: If `root` is not a valid dataset.

    Examples:
        >>> small = {"backbone": "mobilenetv3_small_050", "pretrained": False}
        >>> recipe = leafspot.recipes.maize_detector(root, **small, width=16, hidden=16)
        >>> recipe.schedule
        {'max_steps': 6000}
    """
    albumentations = import_albumentations()
    data_defaults: dict[str, Any] = {
        "image_size": 512,
        "window": 512,
        "crop": 512,
        "zoom": 1,
        "augment": [
            albumentations.HorizontalFlip(),
            albumentations.VerticalFlip(),
            albumentations.ColorJitter(brightness=0.2, contrast=0, saturation=0.2, hue=0),
            albumentations.GaussNoise(std_range=(0.01, 0.04), p=0.25),
        ],
        "split": (0.8, 0, 0.2),
        "batch_size": 2,
    }
    model_defaults: dict[str, Any] = {
        "backbone": "vgg16_bn.tv_in1k",
        "pyramid": False,
        "anchor_sizes": (128, 256, 512),
        "roi_pooling": "max",
        "pool_size": 7,
        "width": 512,
        "hidden": 4096,
        "dropout": 0.25,
        "head": CenterLossHead,
        "sampled_regions": 256,
        "proposal_share": 0,
        "photo_context": False,
        "score_threshold": 0.85,
        "learning_rate": 0.01,
        "weight_decay": 0,
    }
    datamodule = VOCDataModule(root, **data_defaults | dict(data or {}))
    model = MaizeDetector(datamodule.class_names, **model_defaults | model_arguments)
    return Recipe(model, datamodule, {"max_steps": 6000})
