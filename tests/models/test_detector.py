import copy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import SEED, TINY, make_test_trainer
from PIL import Image
from torch.utils.data import DataLoader

from leafspot import (
    NMS,
    CenterLossHead,
    Framing,
    ImprovedFasterRCNN,
    LeafLocator,
    LeafspotError,
    VOCDataModule,
    evaluate,
    make_synthetic_leaves,
)
from leafspot.ops.boxes import compute_iou
from leafspot.structures import DetectionTarget

LOSSES = ["softmax", "rank_sort"]
SHALLOW = {"backbone": "test_resnet", "pretrained": False, "width": 16}
make_detector = partial(ImprovedFasterRCNN, ["rust"], **SHALLOW, hidden=16)


@pytest.fixture(scope="module")
def lesion_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lesions")
    make_synthetic_leaves(directory, 60, size=128, spots=8, spot_sides=(8, 14))
    return VOCDataModule(directory, split=(0.7, 0.15, 0.15))


@pytest.fixture(scope="module", params=LOSSES)
def trained_detector(request, lesion_data):
    torch.manual_seed(SEED)
    model = ImprovedFasterRCNN(lesion_data.class_names, loss=request.param, width=32, hidden=64)
    make_test_trainer(max_epochs=16, check_val_every_n_epoch=8).fit(model, lesion_data)
    return model


def test_training_reaches_high_ap_and_low_count_error(trained_detector, lesion_data):
    report = evaluate(trained_detector, lesion_data)
    assert report.per_class["rust"]["ap_50"] > 0.8
    assert report.per_class["rust"]["f1"] > 0.7
    assert report.metrics["count_error"] < 0.25


def test_boxes_are_in_pixels_of_the_exif_transposed_full_size_image(
    trained_detector, lesion_data, tmp_path
):
    sample, exif = lesion_data.samples("test")[0], Image.Exif()
    exif[274] = 6
    enlarged = Image.open(sample.path).resize((640, 640))
    enlarged.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=95)
    (predictions,) = trained_detector.predict(tmp_path)
    assert (
        compute_iou(sample.boxes[:, None] * 5, predictions.boxes).amax(1) > 0.5
    ).float().mean() > 0.6
    assert sum(predictions.counts().values()) == len(predictions) == len(predictions.names)


@pytest.mark.parametrize("tile_size", [1024, 256])
def test_hundreds_of_lesions_are_reported_with_and_without_tiling(
    trained_detector, lesion_data, tile_size
):
    sample = max(lesion_data.samples("test"), key=lambda sample: len(sample.boxes))
    single_count = trained_detector.predict(sample.path)[0].counts()["rust"]
    model = copy.deepcopy(trained_detector)
    model.framing = Framing(1024, tile_size)
    (predictions,) = model.predict(np.tile(Image.open(sample.path), (8, 8, 1)))
    assert predictions.counts()["rust"] > 400
    assert predictions.counts()["rust"] == pytest.approx(64 * single_count, rel=0.3)


@pytest.mark.parametrize("trained_detector", LOSSES[:1], indirect=True)
def test_the_threshold_is_stored_and_can_be_overridden(trained_detector, lesion_data):
    model, path = copy.deepcopy(trained_detector), lesion_data.samples("test")[0].path
    fitted_threshold = model.score_threshold
    assert fitted_threshold != 0.5 and model.predict(path)[0].scores.min() >= fitted_threshold
    model.score_threshold = 0.999
    trainer = make_test_trainer(max_steps=1)
    trainer.fit(model, lesion_data)
    trainer.save_checkpoint("a.ckpt")
    assert len(ImprovedFasterRCNN.load_from_checkpoint("a.ckpt").predict(path)[0]) == 0
    assert (
        ImprovedFasterRCNN.load_from_checkpoint("a.ckpt", score_threshold=0.2).score_threshold
        == 0.2
    )
    model.score_threshold = None
    assert model.score_threshold < 0.9


def test_without_validation_the_threshold_comes_from_training_photos(trained_detector, lesion_data):
    model = copy.deepcopy(trained_detector)
    model.learning_rate, model._fitted_threshold = 0, 0.99
    make_test_trainer(max_epochs=1).fit(model, VOCDataModule(lesion_data.root, split=(1, 0, 0)))
    assert model.score_threshold == pytest.approx(trained_detector.score_threshold, abs=0.12)
    samples = lesion_data.samples("val") + lesion_data.samples("test")
    predicted_count = sum(map(len, model.predict([sample.path for sample in samples])))
    assert predicted_count == pytest.approx(sum(len(sample.boxes) for sample in samples), rel=0.15)


@pytest.mark.parametrize("loss", LOSSES)
def test_batch_without_boxes_gives_finite_losses_and_gradients(loss):
    model = ImprovedFasterRCNN(["a"], **TINY, loss=loss, head=CenterLossHead)
    healthy = DetectionTarget.from_dict({"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)})
    total = sum(model.losses([torch.rand(3, 20, 70)], [healthy]).values())
    total.backward()
    assert total.isfinite()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_size_preset_supplies_defaults_and_is_saved_expanded():
    fast, accurate = (
        ImprovedFasterRCNN(["rust"], size=size, pretrained=False, width=16)
        for size in ("fast", "accurate")
    )
    assert fast.proposals < accurate.proposals and fast.strides == accurate.strides[1:]
    arguments = accurate.get_config()["arguments"]
    assert (arguments["strides"], arguments["width"]) == ([4, 8, 16, 32], 16)
    assert arguments["backbone"].startswith("efficientnet_b0")


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "alexnet", "pyramid": False, "roi_pooling": "max", "dropout": 0.25},
        {"backbone": "vgg11_bn", "pyramid": False},
        {"backbone": "resnet18", "strides": (4, 8, 16, 32, 64), "anchor_sizes": [[4, 8]] * 5},
        {"backbone": "inception_v3"},
        {"backbone": "vit_tiny_patch16_224"},
        {"backbone": "swin_tiny_patch4_window7_224"},
    ],
    ids=lambda options: options["backbone"],
)
def test_other_architectures_train_and_predict(data, options):
    model = ImprovedFasterRCNN(data.class_names, pretrained=False, width=16, hidden=16, **options)
    initial_weight = model.head.linear.weight.clone()
    make_test_trainer(max_steps=1, limit_val_batches=0).fit(model, data)
    assert not torch.equal(initial_weight, model.head.linear.weight)
    (predictions,) = model.predict(np.zeros((150, 200, 3), np.uint8), score_threshold=0)
    assert (
        len(predictions)
        and predictions.boxes.min() >= 0
        and predictions.boxes[:, 3].max() <= 150.01
    )


def test_fit_accepts_a_torchvision_style_dataloader():
    def make_loader(label):
        target = {"boxes": torch.tensor([[5.0, 5, 30, 30]]), "labels": torch.tensor([label])}
        items = [(torch.rand(3, 64, 80), target)] * 2
        return DataLoader(
            items, batch_size=2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
        )

    model = ImprovedFasterRCNN(["rust"], **TINY)
    trainer = make_test_trainer(max_epochs=1)
    trainer.fit(model, make_loader(0), make_loader(0))
    assert model.framing == (80, 80) and "val_map_50" in trainer.callback_metrics
    with pytest.raises(LeafspotError, match="no background class"):
        make_test_trainer(max_epochs=1).fit(model, make_loader(1))


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_training_runs_under_another_default_dtype(data, precision):
    trainer = make_test_trainer(max_steps=1, precision=precision)
    trainer.fit(ImprovedFasterRCNN(data.class_names, **SHALLOW, hidden=16), data)
    assert trainer.callback_metrics["train_loss"].isfinite()


class LowerScores(NMS):
    def forward(self, predictions, iou_threshold):
        predictions = super().forward(predictions, iou_threshold)
        return predictions._replace(scores=predictions.scores / 2)


@pytest.mark.parametrize(
    ("model_class", "tile_size", "factor"),
    [
        (make_detector, 160, 0.5),
        (make_detector, 96, 0.25),
        (partial(LeafLocator, **SHALLOW), 160, 0.5),
    ],
    ids=["detector", "tiles", "locator"],
)
@pytest.mark.filterwarnings("ignore:.*trained")
def test_the_nms_module_rescores_every_detection(model_class, tile_size, factor):
    model, image = model_class(), torch.rand(3, 120, 160)
    model.framing = Framing(160, tile_size)
    for predictor in model.rpn.predictors:
        predictor.bias.data[::5] = 0
    (expected,) = model.predict(image, score_threshold=0)
    model.nms = LowerScores()
    (actual,) = model.predict(image, score_threshold=0)
    assert len(expected) and torch.equal(actual.scores, factor * expected.scores)
