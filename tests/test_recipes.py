"""The recipes' objects have the published hyperparameters."""

import math
from functools import partial

import pytest
import torch
from helpers import (
    GREEN,
    PAPER,
    QUIET,
    make_ellipse_mask,
    make_synthetic_image,
    make_test_trainer,
    write_class_directories,
)
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import leafspot
from leafspot import (
    CenterLossHead,
    ImprovedFasterRCNN,
    LeafLocator,
    RankSortLoss,
    TransferClassifier,
    recipes,
)
from leafspot.losses.softmax import SoftmaxLoss

NOT_PRETRAINED = {"pretrained": False}
SMALL_MODEL_ARGUMENTS = NOT_PRETRAINED | {
    "backbone": "mobilenetv3_small_050",
    "width": 16,
    "hidden": 16,
}
SMALL_DATA_ARGUMENTS = {"image_size": 96, "window": 96, "crop": 96, "batch_size": 2}


@pytest.fixture(autouse=True)
def uninitialised_vgg_classifier(monkeypatch):
    """timm initialises VGG's 120 million classifier weights, then discards them."""

    def initialise_if_small(initialise, tensor, *args, **kwargs):
        return initialise(tensor, *args, **kwargs) if tensor.numel() < 1 << 24 else tensor

    for name in ("kaiming_uniform_", "kaiming_normal_"):
        monkeypatch.setattr(nn.init, name, partial(initialise_if_small, getattr(nn.init, name)))


@pytest.fixture(scope="module")
def class_root(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("classes"), a=10, b=10)


def find_layers(module, layer_class):
    return [layer for layer in module.modules() if isinstance(layer, layer_class)]


def get_split_fractions(recipe):
    return [
        len(recipe.data.samples(s)) / len(recipe.data.samples()) for s in ("train", "val", "test")
    ]


def get_transform_names(recipe):
    return {type(transform).__name__ for transform in recipe.data.augment}


def list_anchors(model):
    shapes = torch.cat(list(model.rpn.anchor_shapes.values()))
    sizes, ratios = shapes.prod(1).sqrt().round().tolist(), (shapes[:, 1] / shapes[:, 0]).tolist()
    return sorted(zip(sizes, (round(ratio, 2) for ratio in ratios), strict=True))


def test_maize_detector_has_published_settings(dataset_root):
    recipe = recipes.maize_detector(dataset_root, **NOT_PRETRAINED, hidden=32)
    model, roi_head = recipe.model, recipe.model.roi_head
    assert (
        len(find_layers(model.backbone, nn.Conv2d))
        == len(find_layers(model.backbone, nn.BatchNorm2d))
        == 13
    )
    assert (model.strides, roi_head.pooling, model.sampled_regions) == ([16], "max", 256)
    assert isinstance(model.head, CenterLossHead) and model.head.weight == 0.02
    assert {layer.p for layer in find_layers(roi_head, nn.Dropout)} == {0.25}
    assert (model.score_threshold, roi_head.proposal_share) == (0.85, 0)
    assert isinstance(roi_head.loss, SoftmaxLoss)
    assert recipe.data.framing == (512, 512) and get_split_fractions(recipe) == [0.8, 0, 0.2]
    assert get_transform_names(recipe) == {
        "HorizontalFlip",
        "VerticalFlip",
        "ColorJitter",
        "GaussNoise",
    }
    assert recipe.trainer(**QUIET).max_steps == 6000
    (optimizer,), (scheduler,) = model.configure_optimizers()
    assert type(optimizer) is torch.optim.SGD and optimizer.defaults["momentum"] == 0.9
    for _ in range(200):
        optimizer.step()
        scheduler["scheduler"].step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.96**2)


def test_tea_detector_has_published_settings(dataset_root):
    recipe = recipes.tea_detector(dataset_root, **NOT_PRETRAINED)
    model = recipe.model
    assert len(find_layers(model.backbone, nn.Conv2d)) == 53 and model.strides == [4, 8, 16, 32, 64]
    assert list_anchors(model) == [(s, r) for s in (4, 8, 16, 32, 64, 128) for r in (0.5, 1, 2)]
    assert type(model.rpn.loss) is type(model.roi_head.loss) is RankSortLoss
    assert recipe.data.batch_size == 16 and get_split_fractions(recipe) == [0.8, 0.1, 0.1]
    (optimizer,), (scheduler,) = model.configure_optimizers()
    assert type(optimizer) is torch.optim.Adam and scheduler.lr_lambdas[0](50) == 0.5
    settings = optimizer.defaults
    assert (settings["lr"], settings["betas"][0], settings["weight_decay"]) == (0.001, 0.9, 1e-4)


def test_field_diagnosis_has_published_settings_and_trains(tmp_path):
    for index, name in enumerate("aabb"):
        (tmp_path / name).mkdir(exist_ok=True)
        leaf = make_ellipse_mask((64, 64), (4 + 6 * index, 10, 60, 56 - 5 * index))
        Image.fromarray(make_synthetic_image((64, 64), PAPER, (leaf, GREEN))).save(
            tmp_path / name / f"{index}.png"
        )
    recipe = recipes.field_diagnosis(tmp_path, **NOT_PRETRAINED, locator=NOT_PRETRAINED)
    locator, segmenter, classifier = recipe.model.children()
    assert len(find_layers(locator.backbone, nn.Conv2d)) == 13 and recipe.first.model is locator
    assert len(list_anchors(locator)) == 9 and locator.strides == [16]
    settings = [
        getattr(segmenter, name) for name in ("method", "iterations", "time_step", "mu", "nu")
    ]
    assert settings == ["grey", 800, 0.1, 1, 0]
    assert len(find_layers(classifier.backbone, nn.Conv2d)) == 104 and classifier.mode == "finetune"
    tiny_arguments = NOT_PRETRAINED | {"backbone": "mobilenetv3_small_050"}
    recipe = recipes.field_diagnosis(
        tmp_path, **tiny_arguments, image_size=48, locator=tiny_arguments | {"width": 8}
    )
    recipe.fit(max_steps=1, limit_val_batches=0, **QUIET)
    assert len(recipe.model.locator.history) == len(recipe.model.history) == 1


def test_rice_cnn_has_published_settings_and_trains(class_root):
    recipe = recipes.rice_cnn(class_root)
    network, optimizer = recipe.model.backbone, recipe.model.configure_optimizers()
    assert [(c.kernel_size, c.stride) for c in find_layers(network, nn.Conv2d)] == [
        ((9, 9), (2, 2))
    ] * 3
    assert isinstance(network.pool, nn.MaxPool2d) and find_layers(network, nn.BatchNorm2d) == [
        network.normalise
    ]
    assert (optimizer.defaults["lr"], recipe.model.image_size, get_split_fractions(recipe)) == (
        0.01,
        64,
        [0.8, 0, 0.2],
    )
    assert len(next(iter(recipe.data.train_dataloader()))[1]) == 50
    assert recipe.trainer(**QUIET).max_epochs == 20 and get_transform_names(recipe) == {"Affine"}
    assert recipe.fit(max_steps=2, **QUIET).evaluate().metrics["samples"] == 4


def test_maize_transfer_has_published_settings(class_root):
    recipe = recipes.maize_transfer(class_root, **NOT_PRETRAINED)
    model = recipe.model
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())
    assert (model.image_size, model.embedding[-1].in_features) == (299, 2048)
    assert (
        model.cacheable_encoder().views == 50
        and model.configure_optimizers().defaults["lr"] == 0.01
    )
    assert recipe.trainer(**QUIET).max_steps == 4000 and get_split_fractions(recipe) == [
        0.8,
        0.1,
        0.1,
    ]
    scratch_model = recipes.maize_transfer(class_root, transfer=False).model
    assert [c.kernel_size for c in find_layers(scratch_model, nn.Conv2d)] == [(1, 7), (7, 1)] * 3


@pytest.mark.parametrize("make_recipe", [recipes.maize_detector, recipes.tea_detector])
def test_detector_recipe_trains_and_reloads(make_recipe, dataset_root):
    recipe = make_recipe(dataset_root, **SMALL_MODEL_ARGUMENTS, data=SMALL_DATA_ARGUMENTS).fit(
        max_steps=2, **QUIET
    )
    recipe.model.save("model.ckpt")
    assert type(ImprovedFasterRCNN.load_from_checkpoint("model.ckpt")) is type(recipe.model)
    assert 0 <= recipe.evaluate().raw_metrics["map_50"] <= 1


def test_recipe_model_is_not_confused_with_a_user_class_of_the_same_name():
    user_class = type("RiceCNN", (leafspot.CompactClassifier,), {"__module__": "__main__"})
    recipes.RiceCNN(["a", "b"]).save("model.ckpt")
    assert type(leafspot.load_model("model.ckpt")) is recipes.RiceCNN is not user_class


@pytest.mark.parametrize(
    "backbone",
    ["alexnet", "vgg16", "vgg16_bn", "resnet50", "resnet101", "mobilenetv2_100", "inception_v3"],
)
def test_published_backbone_trains(backbone):
    images, options = torch.rand(2, 3, 96, 96), NOT_PRETRAINED | {"backbone": backbone}
    target = {"boxes": torch.tensor([[8.0, 8, 50, 60]]), "labels": torch.tensor([0])}
    if backbone in ("resnet101", "inception_v3"):
        model = TransferClassifier(["a", "b"], **options, mode="finetune", image_size=96)
        batch = (images, torch.tensor([0, 1]))
    else:
        head_arguments = {"width": 8, "hidden": 8, "pyramid": "net" in backbone}
        model = (
            LeafLocator(**options)
            if backbone == "vgg16"
            else ImprovedFasterRCNN(["a"], **options, **head_arguments)
        )
        batch = (list(images), [target] * 2)
    first_weight = next(model.backbone.parameters())
    initial_weight = first_weight.detach().clone()
    make_test_trainer(max_steps=2).fit(model, DataLoader([batch], batch_size=None))
    assert math.isfinite(model.history[-1]["train_loss"]) and not torch.equal(
        first_weight, initial_weight
    )
