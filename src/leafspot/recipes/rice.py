"""A small network, trained from scratch, for rice diseases."""

from typing import Any

from leafspot import CompactClassifier, ImageFolderDataModule
from leafspot.data.datasets.augmentation import import_albumentations
from leafspot.recipes.base import Directory, Overrides, Recipe, make_sgd_optimizer


class RiceCNN(CompactClassifier):
    """The model of `rice_cnn`: `CompactClassifier`, with SGD momentum and no label smoothing."""

    label_smoothing = 0

    def configure_optimizers(self) -> Any:
        return make_sgd_optimizer(self, momentum=0.9)


def rice_cnn(root: Directory, *, data: Overrides = None, **model_arguments: Any) -> Recipe:
    """Build three stages of 9 x 9 convolution and max pooling, for 64 x 64 images.

    Args:
        root: One directory for each class.
        data: Overrides arguments of `ImageFolderDataModule`.
        **model_arguments: Override arguments of `CompactClassifier`.

    Returns:
        A recipe whose model is a `RiceCNN`.

    Raises:
        DataError: If `root` is not a valid dataset.

    Examples:
        >>> recipe = leafspot.recipes.rice_cnn(class_root, kernel_size=5, data={"batch_size": 16})
        >>> recipe.model.class_names, recipe.data.batch_size
        (['blight', 'rust'], 16)
    """
    affine_transform = import_albumentations().Affine(
        scale=(0.8, 1.2), translate_percent=(-0.1, 0.1), rotate=(-30, 30), keep_ratio=True, p=1
    )
    data_defaults: dict[str, Any] = {
        "augment": [affine_transform],
        "repeats": 10,
        "batch_size": 50,
        "split": (0.8, 0, 0.2),
    }
    model_defaults: dict[str, Any] = {
        "kernel_size": 9,
        "pooling": "max",
        "batch_norm": False,
        "image_size": 64,
        "learning_rate": 0.01,
        "weight_decay": 0,
    }
    datamodule = ImageFolderDataModule(root, **data_defaults | dict(data or {}))
    model = RiceCNN(datamodule.class_names, **model_defaults | model_arguments)
    return Recipe(model, datamodule, {"max_epochs": 20})
