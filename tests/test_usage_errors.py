"""Common usage errors raise messages that state the remedy."""

import warnings

import pandas as pd
import pytest
from helpers import TINY, make_test_trainer, write_class_directories

import leafspot


def make_detector(names=("blight", "rust")):
    return leafspot.ImprovedFasterRCNN(names, **TINY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: leafspot.SeverityEstimator("best.ckpt"), "load_model"),
        (lambda data: leafspot.evaluate("best.ckpt", data), "load_model"),
        (lambda data: leafspot.predict_to_csv("best.ckpt", data.root, "a.csv"), "load_model"),
        (lambda data: leafspot.evaluate(make_detector(), data.root), "DataModule"),
        (lambda data: leafspot.to_table([], "plan.csv"), "read_csv"),
        (lambda data: leafspot.summarise([]), "to_table"),
        (lambda data: leafspot.cross_validate(make_detector(), data), "lambda"),
        (lambda data: leafspot.make_trainer(max_time=10), "minutes"),
        (lambda data: make_detector(data), "class_names"),
        (lambda data: leafspot.VOCDataModule(data.root / "Annotations"), "directory above"),
        (lambda data: leafspot.VOCDataModule(data.root / "JPEGImages"), "directory above"),
        (
            lambda data: make_test_trainer().fit(
                leafspot.CompactClassifier(data.class_names), data
            ),
            "photo_labels",
        ),
    ],
)
def test_usage_error_states_the_remedy(data, call, message):
    with pytest.raises((TypeError, leafspot.LeafspotError), match=message):
        call(data)


def test_detector_rejects_class_directories(tmp_path):
    data = leafspot.ImageFolderDataModule(write_class_directories(tmp_path, blight=5, rust=5))
    with pytest.raises(TypeError, match="classifier"):
        make_test_trainer().fit(make_detector(), data)


def test_only_an_untrained_model_warns(data):
    model, path = make_detector(), data.samples()[0].path
    with pytest.warns(UserWarning, match="untrained weights"):
        leafspot.SeverityEstimator(model).predict(path)
    trainer = leafspot.make_trainer(max_steps=1, limit_val_batches=1)
    trainer.fit(model, data)
    with warnings.catch_warnings(action="error"):
        for fitted_model in (model, leafspot.load_model(trainer.log_dir)):
            fitted_model.predict(path)


def test_incomplete_plan_is_reported():
    table = pd.DataFrame({"plot": list("aabb"), "date": [0, 7, 0, 21], "percent": 1})
    with pytest.warns(leafspot.DataWarning, match="on all 3 in"):
        leafspot.audpc(table, "plot")
    with pytest.raises(leafspot.DataError, match="'plot' has blanks"):
        leafspot.summarise(table.replace("b", None), "plot")
