"""Another library's predictions, from a function or through a CSV file."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_voc_object, write_class_directories, write_image, write_voc_pair
from PIL import Image

from leafspot import (
    COCODataModule,
    DataError,
    ImageFolderDataModule,
    MaskDataModule,
    VOCDataModule,
    evaluate,
    to_csv,
)
from leafspot.results import Detections, Diagnosis

ALL_TEST = {"split": (0, 0, 1)}
AS_TEXT = {"dtype": str, "keep_default_na": False}
CONVERTED_NAMES = [
    ("None", "rust"),
    ("NA", "1"),
    ("1", "2"),
    ("01", "1.5"),
    ("true", "false"),
    ("-ve", "=a"),
]


def write_perfect_detections(root, class_names):
    for index in range(7):
        write_voc_pair(root, str(index), make_voc_object(class_names[index % 2]) if index else "")
    data = VOCDataModule(root, **ALL_TEST)
    results = [
        Detections(s.path, s.size, data.class_names, s.boxes, torch.ones(len(s.boxes)), s.labels)
        for s in data.samples()
    ]
    to_csv(results, "predictions.csv")
    return data


def write_perfect_diagnoses(root, class_names):
    data = ImageFolderDataModule(
        write_class_directories(root, **dict.fromkeys(class_names, 3)), **ALL_TEST
    )
    results = [
        Diagnosis(s.path, s.size, class_names, {n: float(n in s.names) for n in class_names}, False)
        for s in data.samples()
    ]
    to_csv(results, "predictions.csv")
    return data


@pytest.mark.parametrize("class_names", CONVERTED_NAMES, ids="-".join)
def test_table_matches_class_names_converted_by_pandas(tmp_path, class_names):
    data = write_perfect_detections(tmp_path / "boxes", class_names)
    for options in ({}, AS_TEXT, {"index_col": "path"}):
        report = evaluate(pd.read_csv("predictions.csv", **options), data, score_threshold=0.5)
        assert report.metrics["map_50"] == report.metrics["f1"] == 1
    data = write_perfect_diagnoses(tmp_path / "classes", class_names)
    for options in ({}, AS_TEXT, AS_TEXT | {"usecols": ["path", "name"]}):
        assert evaluate(pd.read_csv("predictions.csv", **options), data).metrics["accuracy"] == 1


@pytest.mark.parametrize("class_names", [("None", "NA"), ("1", "01")], ids="-".join)
def test_table_rejects_class_names_merged_by_pandas(tmp_path, class_names):
    data = write_perfect_detections(tmp_path, class_names)
    with pytest.raises(DataError, match="keep_default_na=False"):
        evaluate(pd.read_csv("predictions.csv"), data, score_threshold=0.5)
    table = pd.read_csv("predictions.csv", **AS_TEXT)
    assert evaluate(table, data, score_threshold=0.5).metrics["map_50"] == 1


def test_ambiguous_diagnosis_table_raises(tmp_path):
    data = write_perfect_diagnoses(tmp_path, ["None", "rust"])
    table = pd.read_csv("predictions.csv")
    with pytest.raises(DataError, match="no leaf"):
        evaluate(table[["path", "name"]], data)
    with pytest.raises(DataError, match="highest"):
        evaluate(table.assign(name="rust"), data)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"score": -2.0}, "logits"),
        ({"score": 90}, "percentages"),
        ({"score": "0,9"}, "'score'.*0,9"),
        ({"name": None}, "without a name"),
        ({"path": None}, "no path"),
        ({"path": "other.jpg"}, "no photo of the test split"),
        ({"path": lambda table: table["path"].str.replace("3.jpg", "x.jpg")}, "x.jpg"),
        ({"error": "truncated"}, "truncated"),
        ({"x1": 0.1, "y1": 0.1, "x2": 0.5, "y2": 0.5}, "pixels"),
    ],
)
def test_invalid_detection_table_raises(tmp_path, columns, message):
    data = write_perfect_detections(tmp_path, ["rust", "blight"])
    with pytest.raises(DataError, match=message):
        evaluate(
            pd.read_csv("predictions.csv").dropna().assign(**columns), data, score_threshold=0.5
        )


def test_logits_raise_and_series_is_read_by_index(tmp_path):
    data = ImageFolderDataModule(write_class_directories(tmp_path, a=4, b=1), **ALL_TEST)
    with pytest.raises(DataError, match="logits"):
        evaluate(lambda _: torch.tensor([2.0, -1.0]), data)
    assert evaluate(lambda _: pd.Series({"b": 0.1, "a": 0.9}), data).metrics["accuracy"] == 0.8


@pytest.mark.parametrize(
    ("prediction", "message"),
    [(250, "percent"), (-999, "percent"), (np.full((48, 64), -3.0), "logits"), (None, "NaN")],
)
def test_invalid_mask_or_percentage_raises(tmp_path, prediction, message):
    write_image(tmp_path / "a.png")
    mask = np.ones((48, 64), np.uint8)
    mask[:5], mask[5:9] = 0, 2
    Image.fromarray(mask).save(tmp_path / "a_mask.png")
    with pytest.raises(DataError, match=message):
        evaluate(lambda _: prediction, MaskDataModule(tmp_path, lesion=2))


def test_boxes_with_an_extra_column_raise(data):
    prediction = {"boxes": [[10, 10, 30, 30, 0.9]], "scores": [0.9], "labels": [0]}
    with pytest.raises(DataError, match=r"not \(1, 5\)"):
        evaluate(lambda _: prediction, data, score_threshold=0.5)


def test_coco_area_selects_size_range(tmp_path):
    images = [
        {"id": i, "file_name": write_image(tmp_path / f"{i}.jpg", (128, 128)).name}
        for i in range(5)
    ]
    lesion = {"category_id": 1, "bbox": [10, 10, 100, 100], "area": 784}
    document = {
        "images": images,
        "categories": [{"id": 1, "name": "rust"}],
        "annotations": [lesion | {"id": i, "image_id": i} for i in range(5)],
    }
    (tmp_path / "labels.json").write_text(json.dumps(document))
    prediction = {"boxes": [[10, 10, 110, 110]], "scores": [0.9], "labels": [0]}
    data = COCODataModule(tmp_path, **ALL_TEST)
    metrics = evaluate(lambda _: prediction, data, score_threshold=0.5).metrics
    assert metrics["map_small"] == 1 and math.isnan(metrics["map_large"])


def test_task_on_masks_follows_predictions(tmp_path):
    mask = np.zeros((48, 64), np.uint8)
    mask[:20], mask[:5] = 1, 2
    for name in "ab":
        write_image(tmp_path / f"{name}.png")
        Image.fromarray(mask).save(tmp_path / f"{name}_mask.png")
    data = MaskDataModule(tmp_path, lesion=2)
    assert evaluate(lambda _: mask == 1, data).raw_metrics["iou"] == 0.75
    assert evaluate(lambda _: Image.fromarray(mask == 1), data).raw_metrics["iou"] == 0.75
    assert evaluate(lambda _: 20, data).raw_metrics["bias"] == -5
    with pytest.raises(DataError, match="one percentage each"):
        evaluate(lambda path: 20 if path.stem == "a" else mask == 1, data)


def test_each_photo_is_predicted_once(tmp_path):
    data, paths = ImageFolderDataModule(write_class_directories(tmp_path, a=2, b=1), **ALL_TEST), []

    def classify(path):
        paths.append(path)
        return "a"

    classify.task = "classification"  # other libraries' models have this attribute too
    evaluate(classify, data)
    assert paths == [sample.path for sample in data.samples("test")]


@pytest.mark.parametrize("class_without_leaf", ["a", "b"])
def test_no_leaf_count_is_independent_of_sample_order(tmp_path, class_without_leaf):
    data = ImageFolderDataModule(write_class_directories(tmp_path, a=2, b=2), **ALL_TEST)
    report = evaluate(lambda path: None if path.parent.name == class_without_leaf else "a", data)
    assert report.metrics["no_leaf"] == 2
