"""Train on plain backgrounds, and diagnose field photos by masking their background first."""

from typing import Any

from leafspot import (
    ChanVeseSegmenter,
    FieldDiagnoser,
    ImageFolderDataModule,
    LeafLocator,
    PlainLeavesDataModule,
    TransferClassifier,
)
from leafspot.data.datasets.augmentation import make_default_transforms
from leafspot.recipes.base import Directory, Overrides, Recipe


def field_diagnosis(
    root: Directory,
    *,
    cut_out: bool = True,
    locator: Overrides | LeafLocator = None,
    data: Overrides = None,
    **model_arguments: Any,
) -> Recipe:
    """Build a region proposal network on VGG16, greyscale Chan-Vese and a fine-tuned ResNet-101.

    Args:
        root: One directory for each class, of leaves on a plain background.
        cut_out: False for the paper's baseline, the classifier alone.
        locator: Overrides arguments of `LeafLocator`, or is a trained one.
        data: Overrides arguments of `ImageFolderDataModule`.
        **model_arguments: Override arguments of `TransferClassifier`.

    Returns:
        A recipe whose model is a `FieldDiagnoser`. Its `first` trains the locator, if needed.

    Raises:
        DataError: If `root` is not a valid dataset.

    Examples:
        >>> small = {"backbone": "mobilenetv3_small_050", "pretrained": False}
        >>> recipe = leafspot.recipes.field_diagnosis(class_root, cut_out=False, **small)
        >>> recipe.model.classifier.mode
        'finetune'
    """
    datamodule = ImageFolderDataModule(
        root, **{"augment": make_default_transforms(), **(data or {})}
    )
    defaults: dict[str, Any] = {
        "backbone": "resnet101.a1_in1k",
        "mode": "finetune",
        "stages": 1,
        "spread": False,
        "dropout": 0,
    }
    classifier = TransferClassifier(datamodule.class_names, **defaults | model_arguments)
    if not cut_out:
        return Recipe(FieldDiagnoser(None, None, classifier), datamodule)
    locator_recipe = None
    if not isinstance(locator, LeafLocator):
        defaults = {"backbone": "vgg16.tv_in1k", "strides": (16,), "width": 512}
        locator = LeafLocator(**defaults | dict(locator or {}))
        # `datamodule` has validated the files, and the locator must not train on its test split.
        locator_data = PlainLeavesDataModule(root, skip_bad=True).split_like(datamodule)
        locator_recipe = Recipe(locator, locator_data)
    segmenter = ChanVeseSegmenter("grey", mu=1, nu=0, time_step=0.1, iterations=800)
    return Recipe(FieldDiagnoser(locator, segmenter, classifier), datamodule, first=locator_recipe)
