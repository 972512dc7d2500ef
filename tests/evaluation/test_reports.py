import csv
import json
import math
import re

import lxml.html
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    QUIET,
    TINY,
    make_test_trainer,
    make_voc_object,
    write_class_directories,
    write_file,
    write_voc_pair,
)
from scipy import stats
from torch.utils.data import DataLoader

from leafspot import (
    CompactClassifier,
    DataError,
    FieldDiagnoser,
    ImageFolderDataModule,
    ImprovedFasterRCNN,
    LeafspotError,
    VOCDataModule,
    compare,
    cross_validate,
    evaluate,
    to_csv,
)

ALL_TEST = {"split": (0, 0, 1)}


def make_boxes(*indices):
    return [(2 + 10 * index, 8, 10 + 10 * index, 20) for index in indices]


def make_constant_detector(boxes, scores, labels):
    return lambda _: {"boxes": boxes, "scores": scores, "labels": labels}


@pytest.fixture(scope="module")
def class_root(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("classes"), a=50, b=50)


def make_classifier_with_errors(error_indices):
    return lambda path: "ba"["ab".index(path.parent.name) ^ (int(path.stem) not in error_indices)]


def test_detection_metrics_match_manual_calculation(tmp_path):
    names = ["rust", "rust", "rust", "blight"]
    objects = map(make_voc_object, names, make_boxes(0, 1, 2, 3), strict=True)
    write_voc_pair(tmp_path, "a", "".join(objects))
    # True positive, wrong class, false positive, true positive, and one below the threshold.
    model = make_constant_detector(
        make_boxes(0, 1, 5, 3, 2), [0.9, 0.8, 0.7, 0.6, 0.1], [1, 0, 1, 0, 1]
    )
    report = evaluate(model, VOCDataModule(tmp_path, **ALL_TEST), score_threshold=0.5)
    assert report.confusion == {
        "blight": {"blight": 1, "rust": 0, "(missed)": 0},
        "rust": {"blight": 1, "rust": 1, "(missed)": 1},
        "(false alarm)": {"blight": 0, "rust": 1, "(missed)": 0},
    }
    expected_rust = {"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5, "lesions": 3}
    expected_rust |= dict.fromkeys(("ap_50", "ap"), (34 + 33 * 2 / 3) / 101)
    assert report.scores.compute_per_class_metrics()["rust"] == pytest.approx(expected_rust)
    expected = {"precision": 0.5, "recall": 0.5, "count_error": 0}
    assert {name: report.raw_metrics[name] for name in expected} == expected
    assert math.isnan(report.raw_metrics["map_large"]) and math.isnan(report.intervals["map"][0])
    assert report.scores.draw_error(0)[1] == "2 of 4 missed; false alarms: 2"


def test_difficult_boxes_are_ignored(tmp_path):
    extras = ["", *["<difficult>1</difficult>"] * 2]
    objects = map(make_voc_object, ["rust"] * 3, make_boxes(0, 1, 2), extras, strict=True)
    write_voc_pair(tmp_path, "a", "".join(objects))
    model = make_constant_detector(make_boxes(0, 1), [0.6, 0.9], ["rust", "Rust"])
    metrics = evaluate(model, VOCDataModule(tmp_path, **ALL_TEST)).raw_metrics
    assert [metrics[name] for name in ("map", "precision", "recall", "count_error")] == [1, 1, 1, 0]


def test_external_threshold_is_fitted_on_validation_split(tmp_path):
    for split, indices in {"train": [0], "val": [0], "test": [0, 1]}.items():
        write_voc_pair(
            tmp_path / split, "a", "".join(make_voc_object(box=box) for box in make_boxes(*indices))
        )
    data = VOCDataModule(tmp_path)
    model = make_constant_detector(make_boxes(0, 1), [0.8, 0.4], [0, 0])
    metrics = evaluate(model, data).raw_metrics
    assert [metrics["score_threshold"], metrics["recall"]] == pytest.approx([0.6, 0.5])
    with pytest.raises(DataError, match="from 0"):
        evaluate(make_constant_detector(make_boxes(0), [0.8], [1]), data)


@pytest.mark.parametrize("kind", ["boxes", "classes"])
def test_csv_predictions_give_same_metrics_as_model(data, class_root, kind):
    if kind == "boxes":
        model, options = ImprovedFasterRCNN(data.class_names, **TINY), {"score_threshold": 0}
    else:
        model, options, data = CompactClassifier(["a", "b"]), {}, ImageFolderDataModule(class_root)
    to_csv(model.predict([sample.path for sample in data.samples("test")], **options), "out.csv")
    expected, actual = (
        evaluate(source, data, **options) for source in (model, pd.read_csv("out.csv"))
    )
    assert actual.confusion == expected.confusion
    np.testing.assert_equal(
        actual.scores.compute_per_class_metrics(), expected.scores.compute_per_class_metrics()
    )


def test_intervals_are_binomial_and_widen_with_groups(class_root):
    model = make_classifier_with_errors(range(10))
    low, high = evaluate(model, ImageFolderDataModule(class_root, **ALL_TEST)).intervals["accuracy"]
    assert [low, high] == pytest.approx(
        np.divide(stats.binom.interval(0.95, 100, 0.8), 100), abs=0.015
    )
    plants = ImageFolderDataModule(class_root, groups=lambda path: int(path.stem) // 5, **ALL_TEST)
    assert evaluate(model, plants).intervals["accuracy"] == pytest.approx((0.5, 1), abs=0.1)


def test_breakdown_has_report_for_each_subset(class_root):
    weather = {f"{c}/{n}.jpg": "sunny" if n < 20 else "cloudy" for c in "ab" for n in range(50)}
    report = evaluate(
        make_classifier_with_errors(range(10)),
        ImageFolderDataModule(class_root, **ALL_TEST),
        by=weather,
    )
    sunny, cloudy = report.breakdown["sunny"], report.breakdown["cloudy"]
    assert (sunny.metrics["accuracy"], cloudy.metrics["accuracy"]) == (0.5, 1)
    assert sunny.confusion["a"] == {"a": 10, "b": 10} and "sunny" in repr(report.breakdown)


def test_paired_comparison_distinguishes_gain_from_noise(class_root):
    data = ImageFolderDataModule(class_root, **ALL_TEST)
    baseline, better, independent = (
        evaluate(make_classifier_with_errors(n), data)
        for n in (range(20), range(16), range(30, 46))
    )
    result = compare({"base": baseline, "better": better, "other": independent})
    gain, noise = (result.differences[name]["accuracy"] for name in ("better", "other"))
    assert [gain.value, noise.value] == pytest.approx([0.08, 0.08])
    assert gain.is_clear and not noise.is_clear
    assert result.figures["base"]["accuracy"].high > result.figures["better"]["accuracy"].low
    seeds = [evaluate(make_classifier_with_errors(range(count)), data) for count in (10, 16, 22)]
    noisy_gain = compare([baseline, seeds]).differences["model 2"]["accuracy"]
    assert noisy_gain.value == pytest.approx(0.08) and not noisy_gain.is_clear
    result.save("out")
    assert len(pd.read_csv("out/comparison.csv")) == 9


def test_compare_rejects_disjoint_samples(class_root):
    data = ImageFolderDataModule(class_root)
    with pytest.raises(LeafspotError, match="in common"):
        compare(
            [evaluate(make_classifier_with_errors([]), data, split) for split in ("val", "test")]
        )


def test_save_writes_all_files_and_escapes_text(tmp_path):
    names = {"=1+1": 6, "_$a^$ <script>": 2}
    data = ImageFolderDataModule(write_class_directories(tmp_path / "in", **names), **ALL_TEST)
    model = CompactClassifier(data.class_names)
    make_test_trainer(max_steps=1).fit(model, DataLoader([(torch.rand(3, 64, 64), 0)] * 2, 2))
    model.head.linear.bias.data = torch.tensor([100.0, 0])
    evaluate(model, data).save(output_directory := tmp_path / "out")
    metrics = json.loads((output_directory / "report.json").read_bytes())["metrics"]
    expected = {"accuracy": 0.75, "balanced_accuracy": 0.5, "f1": 3 / 7, "samples": 8}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    lines = (output_directory / "confusion.csv").read_text("utf-8-sig").splitlines()
    assert list(csv.reader(lines[1:])) == [["'=1+1", "6", "0"], ["_$a^$ <script>", "2", "0"]]
    figures = {"precision_recall", "embeddings", "confusion", "training"}
    for pattern in ("*.pdf", "*.png"):
        assert {path.stem for path in output_directory.glob(pattern)} == figures

    text = (output_directory / "report.html").read_text("utf-8")
    page = lxml.html.fromstring(text)
    assert not page.xpath("//script") and str(tmp_path) not in text
    assert [source[:5] for source in page.xpath("//@src | //@href")] == ["data:"] * 6
    assert re.search(r"<script>, taken for =1\+1 \(100%\)", page.text_content())


def test_field_diagnosis_of_crop_is_drawn_on_crop(tmp_path):
    write_voc_pair(tmp_path, "a", make_voc_object(box=(10, 10, 30, 30)))
    crops = VOCDataModule(tmp_path, **ALL_TEST).crops()
    model = FieldDiagnoser(None, None, CompactClassifier(["rust", "blight"]))
    evaluator = evaluate(model, crops).scores
    assert evaluator.draw_error(0)[0].size == evaluator.results[0].size != crops.samples()[0].size


def test_evaluate_rejects_classifier_on_boxes(data):
    with pytest.raises(TypeError, match=r"crops\(\)"):
        evaluate(CompactClassifier(data.class_names), data)


def test_cross_validation_scores_every_sample_once(data):
    crops = data.crops()
    result = cross_validate(
        lambda: CompactClassifier(crops.class_names), crops, 3, max_epochs=1, **QUIET
    )
    identities = [sample.identity for sample in result.pooled.scores.samples]
    assert len(identities) == len(set(identities)) == len(crops.samples())
    accuracies = [fold.metrics["accuracy"] for fold in result.folds]
    assert result.metrics["accuracy"] == pytest.approx(sum(accuracies) / 3)
    assert compare([result, result]).differences["model 2"]["accuracy"].value == 0


@pytest.mark.usefixtures("no_figures")
def test_save_replaces_only_report_files(class_root, tmp_path):
    data, output_directory = ImageFolderDataModule(class_root), tmp_path / "out"
    report = evaluate(make_classifier_with_errors([]), data, by=lambda path: path.parent.name)
    report.save(output_directory)
    write_file(output_directory / "notes.csv", "user content")
    report.breakdown = None
    report.save(output_directory)
    assert (output_directory / "notes.csv").exists()
    assert not (output_directory / "breakdown.csv").exists()
    write_file(tmp_path / "classes.csv", "user content")
    with pytest.raises(LeafspotError, match=r"classes\.csv"):
        report.save(tmp_path)
    assert (tmp_path / "classes.csv").read_text() == "user content"


def test_external_probabilities_are_validated(class_root):
    data = ImageFolderDataModule(class_root, **ALL_TEST)
    vectors = evaluate(lambda path: np.eye(2)[[int(path.parent.name == "b")]], data)
    assert vectors.metrics["accuracy"] == 1
    with pytest.raises(DataError, match="not all numbers"):
        evaluate(lambda _: [math.nan] * 2, data)
