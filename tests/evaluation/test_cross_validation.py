"""No state passes between folds."""

import threading
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import QUIET, write_class_directories
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from leafspot import (
    CompactClassifier,
    FieldDiagnoser,
    ImageFolderDataModule,
    LeafspotError,
    cross_validate,
)


@pytest.fixture(scope="module")
def ten_photos(tmp_path_factory):
    return ImageFolderDataModule(write_class_directories(tmp_path_factory.mktemp("ten"), a=5, b=5))


def build_model():
    return CompactClassifier(["a", "b"])


def test_callbacks_loggers_and_checkpoints_are_isolated_by_fold(ten_photos):
    # Only a new callback's first epoch counts as an improvement, so each fold trains for two.
    stopping = EarlyStopping("train_loss", min_delta=1e3, patience=1, check_on_train_epoch_end=True)
    callbacks = [stopping, ModelCheckpoint("custom", "weights", enable_version_counter=False)]
    arguments = {"callbacks": callbacks, "logger": CSVLogger("logs", "run", version=0)} | QUIET
    result = cross_validate(build_model, ten_photos, 3, max_epochs=5, **arguments)
    assert [len(fold.history) for fold in result.folds] == [2, 2, 2]
    for name in ("fold_1", "fold_2", "fold_3"):
        directory = Path("logs/run/version_0", name)
        assert pd.read_csv(directory / "metrics.csv")["epoch"].max() == 1
        assert (directory / "checkpoints/last.ckpt").exists()
        assert Path("custom", name, "weights.ckpt").exists()
    assert stopping.wait_count == 0


@pytest.mark.usefixtures("no_figures")
def test_minimum_group_count_applies_to_pooled_folds(ten_photos):
    result = cross_validate(
        build_model, ten_photos, 3, max_steps=1, default_root_dir="runs", **QUIET
    )
    assert sorted(path.name for path in Path("runs").iterdir()) == ["fold_1", "fold_2", "fold_3"]
    accuracies = [(fold.scores.y_pred == fold.scores.y_true).mean() for fold in result.folds]
    assert result.metrics["accuracy"] == pytest.approx(sum(accuracies) / 3)
    low, high = result.pooled.intervals["accuracy"]
    assert high - low > 0.3 and not result.pooled.notes
    result.save("out")
    assert pd.read_csv("out/folds.csv", index_col=0).loc["accuracy"].notna().all()


def test_shared_module_has_initial_weights_in_each_fold(ten_photos):
    classifier, initial_weights = build_model(), []

    def record_weights(trainer, model):
        initial_weights.append(model.classifier.head.linear.weight.detach().clone())

    arguments = {"max_steps": 2, "callbacks": LambdaCallback(on_fit_start=record_weights)} | QUIET
    result = cross_validate(
        lambda: FieldDiagnoser(None, None, classifier), ten_photos, 2, **arguments
    )
    assert torch.equal(*initial_weights) and result.pooled.metrics["samples"] == 10


def test_cross_validate_rejects_stateful_or_uncopyable_callback(ten_photos):
    used, locked = EarlyStopping("val_score", mode="max"), LambdaCallback()
    used.best_score, locked.lock = torch.tensor(0.9), threading.Lock()
    for callback, message in {used: "earlier fit", locked: "cannot be copied"}.items():
        with pytest.raises(LeafspotError, match=message):
            cross_validate(build_model, ten_photos, 2, callbacks=[callback])


@pytest.mark.parametrize("fold_count", [1, 0, 11, 2.5])
def test_cross_validate_rejects_invalid_fold_count(ten_photos, fold_count):
    with pytest.raises((LeafspotError, TypeError), match="folds"):
        cross_validate(build_model, ten_photos, fold_count)
