import copy

import albumentations
import numpy as np
import pytest
import timm
import torch
from helpers import SEED, TINY, make_test_trainer, write_class_directories, write_image
from lightning import Callback
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, TensorDataset

from leafspot import (
    CompactClassifier,
    ImageFolderDataModule,
    LeafspotError,
    TransferClassifier,
    evaluate,
)


def make_leaf_image(seed, lesion_position=None):
    """Return a 4:1 image of a leaf, with one orange lesion at a fraction of its length."""
    rng = np.random.default_rng(seed)
    green = (rng.normal(0, 8, (4, 12, 3)) + np.array([60, 140, 60])).astype(np.uint8)
    image = Image.fromarray(green).resize((600, 150))
    if lesion_position is not None:
        x, y = lesion_position * 520, rng.uniform(10, 100)
        ImageDraw.Draw(image).ellipse((x, y, x + 80, y + 40), (220, 120, 30))
    return image


@pytest.fixture(scope="module")
def leaf_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("leaves")
    for name, count in (("healthy", 30), ("rust", 12)):
        (root / name).mkdir()
        for n in range(count):
            image = make_leaf_image(n + 100 * count, n / count if name == "rust" else None)
            image.save(root / name / f"{n}.png")
    return ImageFolderDataModule(root)


@pytest.fixture(
    scope="module",
    params=[{}, {"backbone": "vit_small_patch14_dinov2.lvd142m"}],
    ids=["cnn", "vit"],
)
def fitted_model(request, leaf_data):
    torch.manual_seed(SEED)
    model = TransferClassifier(leaf_data.class_names, image_size=126, views=2, **request.param)
    make_test_trainer(max_epochs=15).fit(model, leaf_data)
    return model


def test_lesion_at_the_edge_of_an_elongated_image_is_classified(fitted_model, leaf_data):
    assert evaluate(fitted_model, leaf_data).raw_metrics["balanced_accuracy"] == 1
    images = [make_leaf_image(1, 0.0), make_leaf_image(2, 1.0), make_leaf_image(3)]
    results = fitted_model.predict(images)
    assert [result.name for result in results] == ["rust", "rust", "healthy"]
    assert sum(results[0].probabilities.values()) == pytest.approx(1)
    first, second, healthy = (result.embedding for result in results)
    assert first.dist(second) < first.dist(healthy)


@pytest.mark.parametrize("position", [0.1, 0.9])
def test_grad_cam_peaks_at_the_lesion(fitted_model, position):
    with torch.no_grad():
        heatmap = fitted_model.predict(make_leaf_image(4, position))[0].heatmap()
    peak = (heatmap.amax(0).argmax() + 0.5) / heatmap.shape[1]
    assert peak == pytest.approx((position * 520 + 40) / 600, abs=0.15)


def test_a_low_probability_is_flagged(fitted_model):
    model = copy.deepcopy(fitted_model)
    assert not model.predict(make_leaf_image(1, 0.5))[0].unsure
    model.temperature = 1000
    assert model.predict(make_leaf_image(1, 0.5))[0].unsure


@pytest.mark.parametrize(
    ("backbone", "size"),
    [("inception_v3.tv_in1k", 299), ("resnet101", 224), ("inception_v3.tf_in1k", 299)],
)
def test_input_size_and_normalisation_match_the_pretrained_config(backbone, size):
    model = TransferClassifier(["a", "b"], backbone=backbone, pretrained=False)
    assert model.image_size == size
    expected = timm.get_pretrained_cfg(backbone).mean
    assert model.backbone.normalise.mean.flatten().tolist() == pytest.approx(expected)
    assert list(model.predict(make_leaf_image(0))[0].probabilities) == ["a", "b"]


@pytest.mark.parametrize("use_custom_loader", [False, True])
def test_frozen_mode_keeps_batch_norm_statistics(leaf_data, use_custom_loader):
    model = TransferClassifier(leaf_data.class_names, **TINY, image_size=32)
    before = copy.deepcopy(model.backbone.state_dict())
    loader = DataLoader(TensorDataset(torch.rand(5, 3, 40, 50), torch.tensor([0, 1, 0, 1, 1])), 2)
    make_test_trainer(max_epochs=2).fit(model, loader if use_custom_loader else leaf_data)
    torch.testing.assert_close(model.backbone.state_dict(), before, rtol=0, atol=0)


def test_gradual_unfreezes_from_the_top_down(leaf_data):
    model = TransferClassifier(leaf_data.class_names, **TINY, image_size=32, mode="gradual")
    initial, is_updated = copy.deepcopy(list(model.backbone.parameters())), []

    class UpdateRecorder(Callback):
        def on_train_batch_end(self, *_):
            current = list(model.backbone.parameters())
            is_updated.append([not torch.equal(current[i], initial[i]) for i in (0, -1)])

    make_test_trainer(max_steps=12, callbacks=UpdateRecorder()).fit(model, leaf_data)
    assert [is_updated[i] for i in (0, 4, -1)] == [[False, False], [False, True], [True, True]]


def test_feature_cache_is_reused_and_invalidated(tmp_path):
    data = ImageFolderDataModule(write_class_directories(tmp_path, a=3, b=3), split=(1, 0, 0))

    def count_encoded_images(seed=0, **options):
        torch.manual_seed(seed)
        arguments = TINY | {"image_size": 32, "views": 2} | options
        model, batch_sizes = TransferClassifier(data.class_names, **arguments), []
        model.backbone.register_forward_pre_hook(
            lambda module, inputs: batch_sizes.append(len(inputs[0]) * (module is model.backbone))
        )
        make_test_trainer(max_epochs=3).fit(model, data)
        return sum(batch_sizes)

    assert count_encoded_images() == 12
    assert count_encoded_images() == 0
    assert count_encoded_images(views=3) == 6
    for options in ({"image_size": 40}, {"seed": 1}, {"stages": 2}):
        assert count_encoded_images(**options) == 12
    data.augment = [albumentations.HorizontalFlip()]
    assert count_encoded_images() == 6
    write_image(tmp_path / "a/0.jpg", seed=5)
    with pytest.raises(LeafspotError, match=r"0\.jpg: was changed"):
        count_encoded_images()


def test_imbalanced_classes_get_equal_weight():
    """On identical photos, all that a model can learn is the weight of each class."""
    labels = torch.tensor([0] * 18 + [1] * 2)
    loader = DataLoader(TensorDataset(torch.full((20, 3, 32, 32), 0.5), labels), 20)
    model = TransferClassifier(["common", "rare"], **TINY, image_size=32, learning_rate=0.01)
    make_test_trainer(max_epochs=40).fit(model, loader)
    (result,) = model.predict(torch.full((3, 32, 32), 0.5))
    assert result.probabilities["rare"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("kernel_size", [5, 7, 9, 11])
@pytest.mark.parametrize("pooling", ["max", "mean"])
@pytest.mark.parametrize("factored", [False, True])
def test_the_published_sweep_runs_at_64_pixels(kernel_size, pooling, factored):
    model = CompactClassifier(
        ["a", "b", "c"], kernel_size=kernel_size, pooling=pooling, factored=factored
    )
    kernels = [m.kernel_size for m in model.modules() if isinstance(m, torch.nn.Conv2d)]
    k = kernel_size
    assert kernels == ([(1, k), (k, 1)] if factored else [(k, k)]) * 3
    model(torch.rand(1, 3, 64, 64))[0, 2].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_compact_learns_from_scratch(leaf_data):
    model = CompactClassifier(leaf_data.class_names)
    make_test_trainer(max_epochs=15).fit(model, leaf_data)
    results = model.predict([make_leaf_image(1, 0.3), make_leaf_image(2)])
    assert [result.name for result in results] == ["rust", "healthy"]


def test_data_loader_yields_images_after_fit(leaf_data):
    model = TransferClassifier(leaf_data.class_names, **TINY, image_size=32)
    make_test_trainer(max_steps=1).fit(model, leaf_data)
    assert next(iter(leaf_data.train_dataloader()))[0].ndim == 4


def test_concatenated_datasets_need_equal_class_names(leaf_data, tmp_path):
    other = ImageFolderDataModule(write_class_directories(tmp_path, rust=2))
    concatenated = DataLoader(leaf_data.dataset("train") + other.dataset("train"), 2)
    with pytest.raises(LeafspotError, match="same class_names"):
        make_test_trainer(max_steps=1).fit(CompactClassifier(leaf_data.class_names), concatenated)


def test_flips_make_the_embedding_mirror_invariant():
    model, image = CompactClassifier(["a", "b"]), torch.rand(3, 64, 64)
    first, second = model.predict([image, image.flip(2)], flips=True)
    torch.testing.assert_close(first.embedding, second.embedding)


def test_interrupted_download_raises_leafspot_error(monkeypatch):
    class ConnectionClosed(Exception):
        """Like the errors of the Hub's HTTP client, it is no OSError."""

    def download_weights(*_, **__):
        raise ConnectionClosed

    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", download_weights)
    with pytest.raises(LeafspotError, match="could not be downloaded"):
        TransferClassifier(["a", "b"], backbone="test_resnet")
