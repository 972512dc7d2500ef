"""A modified model reloads as the same model, or is rejected before it trains."""

import copy
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from custom_head import TemperatureHead
from helpers import QUIET, SHALLOW, TINY, make_test_trainer
from lightning import LightningModule
from lightning.pytorch.plugins import TorchSyncBatchNorm
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from leafspot import (
    CenterLossHead,
    ChanVeseSegmenter,
    CheckpointError,
    ClassHead,
    CompactClassifier,
    Framing,
    ImprovedFasterRCNN,
    LeafLocator,
    LeafspotError,
    RankSortLoss,
    SeverityEstimator,
    TransferClassifier,
    VOCDataModule,
    load_model,
    make_trainer,
)
from leafspot.nn.necks import FeaturePyramidNetwork

NAMES = ["blight", "rust"]
DETECTOR_ARGUMENTS = SHALLOW | {"width": 16, "hidden": 16}
make_detector = partial(ImprovedFasterRCNN, NAMES, **DETECTOR_ARGUMENTS)
make_classifier = partial(CompactClassifier, NAMES, widths=[8], hidden=16)
IMAGE = torch.rand(3, 96, 96, generator=torch.Generator().manual_seed(1))


def predict_scores(model):
    if isinstance(model, ImprovedFasterRCNN):
        return model.predict(IMAGE, score_threshold=0)[0].scores
    return torch.tensor([model.predict(IMAGE)[0].probabilities[name] for name in NAMES])


def fit_and_reload(model, data):
    trainer = make_trainer(max_steps=2, **QUIET)
    trainer.fit(model, data if isinstance(model, ImprovedFasterRCNN) else data.crops())
    model.save_pretrained("hub")
    for path in ("hub", trainer.log_dir):
        loaded = load_model(path)
        torch.testing.assert_close(predict_scores(loaded), predict_scores(model), rtol=0, atol=0)
    return loaded


def copy_statistics(module):
    return {k: v.clone() for k, v in module.state_dict().items() if "running" in k}


@pytest.mark.parametrize("make_model", [make_detector, make_classifier])
def test_an_assigned_head_is_used_and_reloads(data, make_model):
    model = make_model()
    model.head = CenterLossHead(16, 2, weight=0.3)
    loaded = fit_and_reload(model, data)
    assert model.head.centers.any() and loaded.head.weight == 0.3
    with pytest.raises(LeafspotError, match="num_classes=3"):
        model.head = ClassHead(16, 3)


class ScaledNeck(FeaturePyramidNetwork):
    def forward(self, *inputs):
        return [2 * features for features in super().forward(*inputs)]


MODIFICATIONS = {
    "neck is .*ScaledNeck": lambda model: setattr(
        model, "neck", ScaledNeck(model.backbone.channels, model.strides, 16)
    ),
    "hidden.2 is .*Sigmoid": lambda model: model.rpn.hidden.append(nn.Sigmoid()),
    r"backbone\.compile\(\)": lambda model: setattr(
        model, "backbone", torch.compile(model.backbone)
    ),
    "a hook": lambda model: model.neck.outputs[0].register_forward_hook(lambda *a: a[2] + 1),
    "hook on backbone": lambda model: model.backbone.register_forward_hook(lambda *a: a[2]),
    "learning_rate is a Tensor": lambda model: setattr(model, "learning_rate", torch.tensor(0.1)),
    "setting loss after": lambda model: setattr(model, "loss", "rank_sort"),
    "size mismatch": lambda model: model.rpn.hidden.__setitem__(0, nn.Conv2d(16, 16, 1)),
}


@pytest.mark.parametrize("message", MODIFICATIONS)
def test_a_change_that_would_not_reload_is_rejected_before_training(data, message):
    model, trainer = make_detector(), make_test_trainer(max_steps=1)
    MODIFICATIONS[message](model)
    with pytest.raises(CheckpointError, match=message):
        trainer.fit(model, data)
    assert trainer.global_step == 0
    with pytest.raises(CheckpointError, match=message):
        SeverityEstimator(model).save("model.ckpt")


def test_the_same_change_in_a_constructor_reloads(data):
    class ScaledDetector(ImprovedFasterRCNN):
        def __init__(self, names, activation):
            super().__init__(names, **DETECTOR_ARGUMENTS)
            self.neck = ScaledNeck(self.backbone.channels, self.strides, 16)
            self.rpn.hidden.append(activation())

    loaded = fit_and_reload(ScaledDetector(NAMES, partial(nn.LeakyReLU, 0.3)), data)
    assert loaded.rpn.hidden[2].negative_slope == 0.3


def test_attributes_are_saved_with_the_value_in_use(data):
    model = make_detector(head=CenterLossHead)
    model.nms_iou, model.head.weight, model.roi_head.proposal_share = 0.7, 0.5, 0.1
    loaded = fit_and_reload(model, data)
    assert (loaded.nms_iou, loaded.head.weight) == (0.7, 0.5)
    assert "nms_iou: 0.7" in Path("lightning_logs/version_0/hparams.yaml").read_text()
    assert loaded.get_config() == model.get_config() and loaded.get_config()["hparams"] == {}
    assert load_model("hub", nms_iou=0.2).nms_iou == 0.2
    assert load_model("hub", head=partial(CenterLossHead, weight=0.1)).head.weight == 0.1


class SavesHyperparameters(CompactClassifier):
    def __init__(self, class_names, head=CenterLossHead):
        super().__init__(class_names, head=head)
        self.save_hyperparameters()


class PrefixesNames(CompactClassifier):
    def __init__(self, class_names):
        super().__init__([f"b{name}" if name.endswith("light") else name for name in class_names])


class RenamesArgument(CompactClassifier):
    def __init__(self, diseases):
        super().__init__(diseases)


class SharedLayerHead(ClassHead):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.alias = self.linear


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: SavesHyperparameters(NAMES),
        lambda: PrefixesNames(["light", "rust"]),
        lambda: RenamesArgument(["rust"]).with_classes(NAMES),
        lambda: make_classifier(head=SharedLayerHead),
    ],
)
def test_subclasses_reload(data, make_model):
    assert fit_and_reload(make_model(), data).class_names == NAMES


def test_an_unsaveable_argument_or_an_unused_override_is_rejected(data):
    class TakesFunction(CompactClassifier):
        def __init__(self, names, function):
            super().__init__(names)

    class OverridesForward(CompactClassifier):
        def forward(self, images):
            return -super().forward(images)

    with pytest.raises(CheckpointError, match="built with function"):
        make_test_trainer().fit(TakesFunction(NAMES, lambda: 0), data.crops())
    with pytest.raises(LeafspotError, match="overrides forward"):
        make_test_trainer().fit(OverridesForward(NAMES), data.crops())


class GatedPooling(TransferClassifier):
    def __init__(self, names):
        super().__init__(names, **TINY, image_size=32)
        self.gate = nn.Conv2d(self.backbone.channels[-1], 1, 1)

    def pool(self, feature_maps):
        return super().pool([*feature_maps[:-1], feature_maps[-1] + self.gate(feature_maps[-1])])


class PowerPooling(TransferClassifier):
    def __init__(self, names, power):
        super().__init__(names, **TINY, image_size=32, views=1)
        self.power = power

    def pool(self, feature_maps):
        return super().pool([(1 + features.abs()) ** self.power for features in feature_maps])


def test_a_layer_in_pool_trains(data):
    model = GatedPooling(NAMES)
    before = model.gate.bias.detach().clone()
    make_test_trainer(max_steps=2).fit(model, data.crops())
    assert not torch.equal(model.gate.bias, before)


def test_different_pooling_functions_share_no_cached_features(data):
    def fit_feature_mean(power, crops):
        torch.manual_seed(0)
        make_test_trainer(max_epochs=1).fit(model := PowerPooling(NAMES, power), crops)
        return model.embedding[0].mean

    fit_feature_mean(1, shared := data.crops())
    torch.testing.assert_close(fit_feature_mean(3, shared), fit_feature_mean(3, data.crops()))


@pytest.mark.parametrize("kind", ["detector", "classifier"])
def test_a_frozen_backbone_keeps_its_statistics(data, kind):
    model = make_detector() if kind == "detector" else make_classifier()
    model.backbone.requires_grad_(False)
    before = copy_statistics(model.backbone)
    make_test_trainer(max_steps=2).fit(model, data if kind == "detector" else data.crops())
    torch.testing.assert_close(copy_statistics(model.backbone), before, rtol=0, atol=0)


def test_gradual_unfreezing_skips_frozen_parameters(data):
    model = TransferClassifier(NAMES, **TINY, image_size=32, mode="gradual")
    model.backbone.body.blocks[-1].requires_grad_(False)
    expected = [parameter.requires_grad for parameter in model.parameters()]
    before = copy.deepcopy(model.backbone.body.blocks[-1].state_dict())
    make_test_trainer(max_steps=4).fit(model, data.crops())
    assert [parameter.requires_grad for parameter in model.parameters()] == expected
    torch.testing.assert_close(model.backbone.body.blocks[-1].state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("batch_count", "expected_momentum"), [(0, 1), (3, 0.25), (500, 0.02)])
def test_batch_norm_momentum_depends_on_the_batch_count(data, batch_count, expected_momentum):
    model, means = make_detector(), []
    layer = model.neck.laterals[0][1]
    layer.running_mean.fill_(7), layer.num_batches_tracked.fill_(batch_count)
    layer.register_forward_hook(lambda _, inputs, __: means.append(inputs[0].mean((0, 2, 3))))
    model.losses(*next(iter(data.train_dataloader())))
    expected = 7 * (1 - expected_momentum) + expected_momentum * means[0]
    torch.testing.assert_close(layer.running_mean, expected)


def test_the_detector_trains_inside_another_module(dataset_root):
    class Wrapper(LightningModule):
        def __init__(self):
            super().__init__()
            self.detector = make_detector()

        def training_step(self, batch):
            return sum(self.detector.losses(*batch).values())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    wrapper, data = Wrapper(), VOCDataModule(dataset_root, image_size=192, crop=64)
    make_test_trainer(max_steps=1).fit(wrapper, data.train_dataloader())
    assert wrapper.detector.framing == Framing(192, 192)
    (other := Wrapper()).load_state_dict(wrapper.state_dict())
    assert other.detector.framing == Framing(192, 192)


@pytest.mark.parametrize("kind", ["detector", "classifier"])
def test_state_dict_includes_the_fitted_state(data, kind):
    make_model = make_detector if kind == "detector" else make_classifier
    model, other = make_model(), make_model()
    make_test_trainer(max_epochs=1).fit(model, data if kind == "detector" else data.crops())
    assert other.get_fitted_state() != model.get_fitted_state()
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, "weights.safetensors")
    other.load_state_dict(load_file("weights.safetensors"))
    assert other.get_fitted_state() == model.get_fitted_state()
    with pytest.raises(CheckpointError, match="another order"):
        model.with_classes(NAMES[::-1]).load_state_dict(model.state_dict())


def test_class_names_override_is_mapped_by_name():
    (model := make_classifier()).save("model.ckpt")
    reordered = load_model("model.ckpt", class_names=NAMES[::-1])
    assert reordered.class_names == NAMES[::-1]
    torch.testing.assert_close(predict_scores(reordered), predict_scores(model))
    load_model("model.ckpt", class_names=["tizón", "rust"]).save("renamed.ckpt")
    assert load_model("renamed.ckpt").class_names == ["tizón", "rust"]
    with pytest.raises(CheckpointError, match="with_classes"):
        load_model("model.ckpt", class_names=["rust", "mildew"])


def test_with_classes_reorders_every_class_axis():
    class PairHead(ClassHead):
        def __init__(self, in_features, num_classes):
            super().__init__(in_features, num_classes)
            self.pairs = nn.Parameter(torch.rand(num_classes, 3, num_classes))

    model = make_classifier(head=PairHead)
    assert torch.equal(model.with_classes(NAMES[::-1]).head.pairs, model.head.pairs.flip(0, 2))


def test_synchronised_batch_norm_keeps_fused_activations():
    model = ImprovedFasterRCNN(NAMES, **TINY)
    with torch.no_grad():
        for _ in range(30):  # so that no layer's output vanishes
            model.backbone(torch.rand(2, 3, 64, 64))
    expected, plugin = model.eval().backbone(IMAGE[None]), TorchSyncBatchNorm()
    for convert in (plugin.apply, plugin.revert):
        torch.testing.assert_close(convert(model).eval().backbone(IMAGE[None]), expected)
    model.save("model.ckpt")
    torch.testing.assert_close(load_model("model.ckpt").eval().backbone(IMAGE[None]), expected)


def test_a_last_batch_of_one_trains():
    loader = DataLoader(TensorDataset(torch.rand(3, 3, 32, 32), torch.tensor([0, 1, 0])), 2)
    model = TransferClassifier(NAMES, **TINY, image_size=32, mode="finetune")
    (trainer := make_test_trainer(max_epochs=1)).fit(model, loader)
    assert trainer.global_step == 2 and model.backbone.body.bn1.num_batches_tracked == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RankSortLoss()(torch.zeros(2), torch.tensor([3.0, 0])), "at most 1"),
        (lambda: CenterLossHead(4, 2).penalty(torch.zeros(1, 4), torch.tensor([-1])), "not -1"),
        (lambda: ChanVeseSegmenter()([IMAGE * 4 - 2]), "Do not normalise"),
        (lambda: make_detector()([IMAGE * 255]), "Do not normalise"),
        (lambda: make_classifier()([IMAGE * 4 - 2]), "Do not normalise"),
        (lambda: make_detector(score_threshold=50), "score_threshold"),
        (lambda: make_detector().predict(IMAGE, score_threshold=50), "score_threshold"),
        (lambda: setattr(make_detector(), "nms_iou", 40), "nms_iou"),
        (lambda: make_classifier(unsure_below=70), "unsure_below"),
        (lambda: setattr(LeafLocator(**TINY), "head", ClassHead(4, 1)), "no head"),
    ],
)
def test_a_value_out_of_range_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "backbone",
    ["maxvit_pico_rw_256", "coatnet_pico_rw_224", "levit_128s", "efficientformerv2_s0", "rsnet"],
)
def test_an_unsuitable_backbone_is_rejected_when_built(backbone):
    with pytest.raises(LeafspotError, match=backbone):
        make_detector(backbone=backbone)


def test_module_instance_as_backbone_is_rejected():
    with pytest.raises(TypeError, match="name of a timm model"):
        make_detector(backbone=nn.Identity())


def test_a_backbone_from_outside_the_registry_reloads_without_its_source(tmp_path):
    arguments = {"act_layer": "silu"}
    weights = timm.create_model("test_resnet", **arguments).state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    config = {"architecture": "test_resnet", "model_args": arguments}
    config["pretrained_cfg"] = {"input_size": [3, 64, 64], "mean": [0.3] * 3, "std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = make_detector(backbone=f"local-dir:{tmp_path}", pretrained=True)
    model.save("model.ckpt")
    (tmp_path / "config.json").unlink()
    torch.testing.assert_close(predict_scores(load_model("model.ckpt")), predict_scores(model))


def test_losses_map_a_batchs_classes_by_name(data):
    model, labels = ImprovedFasterRCNN(NAMES[::-1], **DETECTOR_ARGUMENTS), []
    model.head.update = lambda _, batch_labels: labels.extend(batch_labels.tolist())
    images, targets = next(iter(data.train_dataloader()))
    is_rust = [target["labels"] == data.class_names.index("rust") for target in targets]
    for target, rows in zip(targets, is_rust, strict=True):
        target |= {key: target[key][rows] for key in ("boxes", "labels", "iscrowd")}
    model.losses(images, targets)
    assert set(labels) == {model.class_names.index("rust")}


def test_a_subclass_may_rename_arguments_keep_logs_and_override_hooks(data):
    class EpochRecorder(CompactClassifier):
        def __init__(self, names, lr=1e-3):
            super().__init__(names, learning_rate=lr)
            self.epochs = []

        def setup(self, stage):
            self.metric = MeanMetric()

        def on_validation_epoch_end(self):
            self.epochs.append(self.current_epoch)
            self.log("val_score", 1 / (1 + self.current_epoch))

    model = EpochRecorder(NAMES)
    model.hparams.note = "pilot"
    (trainer := make_trainer(max_epochs=3, **QUIET)).fit(model, data.crops())
    assert model.epochs == [0, 1, 2]
    loaded = load_model(trainer.log_dir, lr=1e-5)
    assert (loaded.learning_rate, loaded.hparams.note) == (1e-5, "pilot")


def test_with_classes_rejects_unmappable_state():
    class WeightedHead(ClassHead):
        def __init__(self, in_features, num_classes, weights):
            super().__init__(in_features, num_classes)

    with pytest.raises(LeafspotError, match="weights seems"):
        make_classifier(head=partial(WeightedHead, weights=[1, 9])).with_classes(NAMES[::-1])
    (model := make_classifier()).register_buffer("priors", torch.ones(2))
    with pytest.raises(LeafspotError, match="priors seems"):
        model.with_classes(NAMES[::-1])


@pytest.mark.parametrize("kind", ["lambda", "star"])
def test_lambda_and_variadic_heads_are_saved(kind):
    class VariadicHead(ClassHead):
        def __init__(self, *args, temperature=1, **kwargs):
            super().__init__(*args, **kwargs)
            self.temperature = temperature

    heads = {
        "lambda": lambda *sizes: TemperatureHead(*sizes, 5),
        "star": partial(VariadicHead, temperature=5),
    }
    model = CompactClassifier(["a", "b"], head=heads[kind])
    rebuilt = CompactClassifier.from_config(model.get_config())
    assert rebuilt.with_classes(["a", "b", "c"]).head.temperature == 5


NOTEBOOK_SCRIPT = """
import sys, torch, leafspot
from functools import partial
from pathlib import Path

class MyHead(leafspot.ClassHead):
    def __init__(self, in_features, num_classes, temperature=2.0):
        super().__init__(in_features, num_classes)
        self.temperature = temperature
    def forward(self, features):
        return super().forward(features) / self.temperature

class MyModel(leafspot.ImprovedFasterRCNN):
    def __init__(self, names, notes, width=16):
        super().__init__(names, width=width, head=partial(MyHead, temperature=4.0))

data = leafspot.VOCDataModule(sys.argv[1])
scores = lambda model: model.predict(data.samples()[0].path, score_threshold=0)[0].scores
if sys.argv[2] == "train":
    model = MyModel(data.class_names, Path("notes.txt"), 24)
    trainer = leafspot.make_trainer(max_steps=2, accelerator="cpu")
    trainer.fit(model, data)
    trainer.save_checkpoint("my.ckpt")
    torch.save(scores(model), "scores.pt")
else:
    try:
        MyModel(data.class_names, None)
    except leafspot.LeafspotError as error:
        print("Connect to the internet" in str(error))
    with torch.inference_mode():
        model = leafspot.ImprovedFasterRCNN.load_from_checkpoint("my.ckpt")
    saved = torch.load("scores.pt")
    print(type(model).__name__, len(saved) > 0, torch.equal(scores(model), saved))
"""


def test_subclasses_in_main_reload_in_a_new_process_without_the_hub(
    dataset_root, tmp_path, monkeypatch
):
    command = [sys.executable, "-c", NOTEBOOK_SCRIPT, dataset_root]
    subprocess.run([*command, "train"], check=True, capture_output=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    output = subprocess.check_output([*command, "load"], text=True)
    assert output.split() == ["True", "MyModel", "True", "True"]
    with pytest.raises(CheckpointError, match="Define or import MyModel"):
        ImprovedFasterRCNN.load_from_checkpoint("my.ckpt")
