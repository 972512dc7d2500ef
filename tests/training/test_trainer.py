import copy
import logging
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import QUIET, TINY, make_test_trainer
from lightning import Callback
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from torch.utils.data import DataLoader, IterableDataset

from leafspot import (
    CheckpointError,
    ClassHead,
    CompactClassifier,
    ImprovedFasterRCNN,
    LeafspotError,
    TransferClassifier,
    VOCDataModule,
    load_model,
    make_trainer,
)


class EarlyBestClassifier(CompactClassifier):
    def on_validation_epoch_end(self):
        self.temperature = 10 + self.current_epoch
        self.log("val_score", [0.1, 0.9, 0.2, 0.3][self.current_epoch])


@pytest.mark.parametrize(("split", "best_epoch"), [((0.8, 0.2, 0), 1), ((1, 0, 0), 2)])
def test_fit_ends_with_the_best_weights_and_keeps_the_last(dataset_root, split, best_epoch):
    data = VOCDataModule(dataset_root, split=split).crops()
    model, trainer = EarlyBestClassifier(data.class_names), make_trainer(max_epochs=3, **QUIET)
    trainer.fit(model, data)
    directory = Path(trainer.checkpoint_callback.best_model_path).parent
    assert sorted(path.name for path in directory.iterdir()) == ["best.ckpt", "last.ckpt"]
    best, last = (torch.load(directory / f"{name}.ckpt") for name in ("best", "last"))
    assert (best["epoch"], last["epoch"]) == (best_epoch, 2)
    torch.testing.assert_close(model.state_dict(), best["state_dict"], rtol=0, atol=0)
    assert model.temperature == (11 if split[1] else 1)


@pytest.mark.parametrize(("tolerance", "best_epoch"), [(0.05, 1), (0.15, 2), (0.25, 3), (9, 3)])
def test_later_weights_win_within_the_tolerance_of_the_highest_score(data, tolerance, best_epoch):
    class Declining(CompactClassifier):
        def on_validation_epoch_end(self):
            self.log("val_score", [0.1, 0.9, 0.8, 0.7, 0.6][self.current_epoch])
            self.log("validation_tolerance", tolerance)

    trainer = make_trainer(max_epochs=5, limit_train_batches=1, limit_val_batches=1, **QUIET)
    trainer.fit(Declining(data.class_names, widths=(8,)), data.crops())
    assert torch.load(trainer.checkpoint_callback.best_model_path)["epoch"] == best_epoch


def test_resumed_run_restores_its_best_weights(data):
    crops, first = data.crops(), make_trainer(max_epochs=3, **QUIET)
    first.fit(EarlyBestClassifier(data.class_names), crops)
    last = Path(first.checkpoint_callback.best_model_path).with_name("last.ckpt")
    model = EarlyBestClassifier(data.class_names)
    make_trainer(max_epochs=4, **QUIET).fit(model, crops, ckpt_path=last)
    assert model.temperature == 11
    assert last.exists()


def test_custom_checkpoint_callback_and_model_in_eval_mode(data):
    model = CompactClassifier(data.class_names).eval()
    make_trainer(max_steps=1, callbacks=[ModelCheckpoint("mine")], **QUIET).fit(model, data.crops())
    assert len(list(Path("mine").iterdir())) == 1
    assert model.backbone.normalise.num_batches_tracked == 1


def test_a_run_that_stops_within_an_epoch_is_validated(data):
    trainer = make_trainer(max_steps=2, **QUIET)
    trainer.fit(CompactClassifier(data.class_names), data.crops())
    assert trainer.checkpoint_callback.best_model_score > 0


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bfloat16_only_where_it_is_native(monkeypatch, native, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert make_trainer(**QUIET).precision == precision


def make_model(**options):
    return CompactClassifier(["blight", "rust"], widths=[4], hidden=8, **options)


def fit_model(model, data, ckpt_path=None, **arguments):
    trainer = make_trainer(**QUIET | arguments)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer


def get_best_epoch(trainer):
    return torch.load(trainer.checkpoint_callback.best_model_path)["epoch"]


def test_trainer_rejects_a_second_model(data):
    trainer = fit_model(make_model(), data.crops(), max_epochs=1)
    with pytest.raises(LeafspotError, match="fitted another model"):
        trainer.fit(make_model(), data.crops())
    trainer = fit_model(model := make_model(), data.crops(), max_epochs=1)
    model.head = ClassHead(8, 2)
    with pytest.raises(LeafspotError, match="fitted another model"):
        trainer.fit(model, data.crops())


@pytest.mark.parametrize("split", [(0.5, 0.5, 0), (1, 0, 0)])
def test_scores_on_different_validation_sets_are_not_compared(dataset_root, data, split):
    fit_model(EarlyBestClassifier(data.class_names), data.crops(), max_epochs=3)
    other = VOCDataModule(dataset_root, split=split, seed=1).crops()
    model = EarlyBestClassifier(data.class_names)
    assert get_best_epoch(fit_model(model, other, "last", max_epochs=4)) == 3


@pytest.mark.parametrize(("fraction", "expected_epoch"), [(0.1, 3), (0.5, 1)])
def test_small_validation_set_selects_no_checkpoint(dataset_root, fraction, expected_epoch):
    class ScoresByEpoch(CompactClassifier):
        def log_metrics(self, metrics, split, progress_bar_key):
            super().log_metrics({"score": [0.1, 0.9, 0.2, 0.3][self.current_epoch]}, split, "")

    data = VOCDataModule(dataset_root, split=(1 - fraction, fraction, 0)).crops()
    trainer = fit_model(ScoresByEpoch(data.class_names), data, max_epochs=4)
    assert get_best_epoch(trainer) == expected_epoch


@pytest.mark.parametrize("interval", [{"check_val_every_n_epoch": 2}, {"val_check_interval": 2}])
def test_the_final_weights_are_validated(data, interval):
    trainer = fit_model(make_model(), data.crops(), max_epochs=3, limit_train_batches=3, **interval)
    assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 9


def test_load_model_selects_the_latest_run(data):
    for hidden in (4, 5, 6):
        model = CompactClassifier(data.class_names, hidden=hidden)
        fit_model(model, data.crops(), max_steps=1, logger=False)
        assert load_model(".").head.in_features == hidden


@pytest.mark.parametrize("max_epochs", [3, 4])
def test_a_resumed_run_that_never_improves_has_the_best_checkpoint(data, max_epochs):
    fit_model(EarlyBestClassifier(data.class_names), data.crops(), max_epochs=3)
    model = EarlyBestClassifier(data.class_names)
    trainer = fit_model(model, data.crops(), "last", max_epochs=max_epochs)
    assert trainer.log_dir.endswith("version_1") and load_model(trainer.log_dir).temperature == 11


@pytest.mark.parametrize(("options", "expected"), [({}, 0.01), ({"learning_rate": 0.03}, 0.03)])
def test_the_learning_rate_in_use_after_resuming_is_the_saved_one(data, options, expected):
    fit_model(make_model(learning_rate=0.01), data.crops(), max_epochs=1)
    trainer = fit_model(make_model(**options), data.crops(), "last", max_epochs=2)
    assert trainer.lr_scheduler_configs[0].scheduler.base_lrs[0] == pytest.approx(expected)
    assert load_model(trainer.log_dir).learning_rate == expected


def test_resuming_from_a_damaged_checkpoint_is_rejected(data):
    trainer = fit_model(make_model(), data.crops(), max_epochs=1)
    path = Path(trainer.log_dir, "checkpoints/last.ckpt")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="damaged"):
        fit_model(make_model(), data.crops(), path, max_epochs=2)


@pytest.mark.parametrize("kind", ["softmax", "rank_sort", "classifier"])
def test_divergence_is_an_error(data, kind):
    model = make_model(learning_rate=1e12)
    if kind != "classifier":
        model = ImprovedFasterRCNN(data.class_names, **TINY, loss=kind, learning_rate=1e12)
    with pytest.raises(LeafspotError, match="lower learning_rate"):
        fit_model(model, data.crops() if kind == "classifier" else data, max_epochs=4)
    torch.nn.init.constant_(model.head.linear.weight, torch.nan)
    with pytest.raises(LeafspotError, match="diverged"):
        model.predict(data.samples()[0].path)


def test_true_16_bit_precision_leaves_boxes_in_float32():
    class RecordsBoxes(ImprovedFasterRCNN):
        def losses(self, images, truths):
            boxes.append(truths[0].boxes.tolist())
            return super().losses(images, truths)

    boxes, target = [], {"boxes": torch.tensor([[9.0, 9, 601, 41]]), "labels": torch.zeros(1)}
    loader = DataLoader([([torch.rand(3, 64, 640)], [target])], batch_size=None)
    fit_model(RecordsBoxes(["rust"], **TINY), loader, max_steps=1, precision="bf16-true")
    assert boxes == [[[9, 9, 601, 41]]]


def test_weight_averaging_works_and_its_stochastic_form_is_rejected(data):
    with pytest.raises(LeafspotError, match="WeightAveraging instead"):
        fit_model(make_model(), data.crops(), callbacks=StochasticWeightAveraging(0.01))
    model = make_model()
    trainer = fit_model(model, data.crops(), max_epochs=2, callbacks=WeightAveraging())
    torch.testing.assert_close(load_model(trainer.log_dir).state_dict(), model.state_dict())
    assert model.temperature != 1 and model.fit_fingerprints


def test_an_iterable_dataset_advances_the_schedule():
    class Images(IterableDataset):
        def __iter__(self):
            return ((torch.rand(3, 32, 32), index % 2) for index in range(4))

    model = TransferClassifier(["a", "b"], **TINY, image_size=32, mode="gradual")
    before = model.backbone.body.conv_stem.weight.detach().clone()
    trainer = fit_model(model, DataLoader(Images(), 2), max_epochs=5)
    assert not torch.equal(model.backbone.body.conv_stem.weight, before)
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.2 * model.learning_rate


def test_max_time_covers_computing_features(data, monkeypatch):
    class SlowFeatures(TransferClassifier):
        def pool(self, feature_maps):
            skipped_seconds.append(60 * len(feature_maps[0]))
            return super().pool(feature_maps)

    skipped_seconds, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped_seconds))
    model = SlowFeatures(data.class_names, **TINY, image_size=32, views=5)
    trainer = fit_model(
        model, data.crops(batch_size=2), max_time={"minutes": 30}, limit_val_batches=0
    )
    assert trainer.global_step > 0 and sum(skipped_seconds) <= 33 * 60


def test_apple_gpus_are_not_chosen(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: False))
    assert make_trainer().strategy.root_device.type == "cpu"


def test_predict_is_thread_safe(data):
    model, paths = make_model(), [sample.path for sample in data.samples()] * 3
    before = copy.deepcopy(model.state_dict())

    def predict_probabilities(path):
        return model.predict(path)[0].probabilities

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(predict_probabilities, paths))
        assert actual == list(map(predict_probabilities, paths))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "limit", [{"max_epochs": 2}, {"max_steps": 12}, {"max_time": {"seconds": 2}}]
)
def test_learning_rate_schedule_follows_each_limit(data, limit):
    learning_rates = []

    class LearningRateRecorder(Callback):
        def on_train_batch_start(self, trainer, *_):
            learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])
            time.sleep(0.02)

    model = CompactClassifier(data.class_names, learning_rate=0.01, widths=[4])
    trainer = make_test_trainer(callbacks=LearningRateRecorder(), limit_val_batches=0, **limit)
    trainer.fit(model, data.crops())
    assert learning_rates[0] < 0.005 and max(learning_rates) > 0.007 and learning_rates[-1] < 0.003


def test_fit_restores_filters_and_the_validation_interval(data):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    model, crops, expected = make_model(), data.crops(), list(warnings.filters)
    trainer = fit_model(model, crops, max_epochs=1, check_val_every_n_epoch=3)
    assert warnings.filters == expected and logger.filters == []
    assert trainer.check_val_every_n_epoch == 3 and "val_score" in model.history[0]
