"""Frozen Inception V3 features for maize diseases (Chen et al., Smart Agriculture, 2019)."""

from typing import Any

from leafspot import CompactClassifier, ImageFolderDataModule, TransferClassifier
from leafspot.data.datasets.augmentation import import_albumentations
from leafspot.recipes.base import Directory, Overrides, Recipe, make_sgd_optimizer

_VIEWS_PER_PHOTO = 50  # the paper augments 93 photos to 4,604 images


class MaizeTransfer(TransferClassifier):
    """The model of `maize_transfer`: `TransferClassifier`, with SGD and no label smoothing."""

    label_smoothing = 0

    def configure_optimizers(self) -> Any:
        return make_sgd_optimizer(self, momentum=0)


class MaizeScratch(CompactClassifier):
    """The baseline of `maize_transfer`: `CompactClassifier`, with SGD and no label smoothing."""

    label_smoothing = 0

    def configure_optimizers(self) -> Any:
        return make_sgd_optimizer(self, momentum=0)


def maize_transfer(
    root: Directory,
    *,
    transfer: bool = True,
    augment: bool = True,
    data: Overrides = None,
    **model_arguments: Any,
) -> Recipe:
    """Build a fully connected network on Inception V3 feature vectors that are computed once.

    Args:
        root: One directory for each class.
        transfer: False for the paper's from-scratch network, with factored 7 x 7 kernels.
        augment: False to train without augmentation.
        data: Overrides arguments of `ImageFolderDataModule`.
        **model_arguments: Override arguments of `TransferClassifier` or `CompactClassifier`.

    Returns:
        A recipe whose model is a `MaizeTransfer` or, without `transfer`, a `MaizeScratch`.

    Raises:
        DataError: If `root` is not a valid dataset.

    Examples:
        >>> recipe = leafspot.recipes.maize_transfer(class_root, transfer=False)
        >>> type(recipe.model).__name__
        'MaizeScratch'
    """
    albumentations = import_albumentations()
    transforms = [
        albumentations.Rotate(180, p=1),
        albumentations.ColorJitter(0.2, 0.2, 0.2, 0.03, p=1),
    ]
    data_defaults: dict[str, Any] = {
        "augment": augment and transforms,
        "repeats": _VIEWS_PER_PHOTO,
        "batch_size": 100,
        "split": (0.8, 0.1, 0.1),
    }
    model_defaults: dict[str, Any] = {"learning_rate": 0.01, "weight_decay": 0}
    if transfer:
        model_defaults |= {
            "backbone": "inception_v3.tv_in1k",
            "mode": "frozen",
            "views": _VIEWS_PER_PHOTO,
            "stages": 1,
            "spread": False,
            "dropout": 0,
        }
    else:
        model_defaults |= {
            "kernel_size": 7,
            "factored": True,
            "image_size": 224,
            "widths": (96, 256, 384),
            "hidden": 1024,
        }
    datamodule = ImageFolderDataModule(root, **data_defaults | dict(data or {}))
    model_class = MaizeTransfer if transfer else MaizeScratch
    model = model_class(datamodule.class_names, **model_defaults | model_arguments)
    return Recipe(model, datamodule, {"max_steps": 4000})
