"""Small test sets, perfect scores, and the range of intervals."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import BOX, write_class_directories, write_image, write_voc_pair
from PIL import Image
from scipy import stats

from leafspot import (
    DataError,
    ImageFolderDataModule,
    LeafspotError,
    MaskDataModule,
    VOCDataModule,
    compare,
    evaluate,
)

ALL_TEST = {"split": (0, 0, 1)}


def detect_lesion(path):
    return {"boxes": [BOX], "scores": [0.9], "labels": ["rust"]}


def get_true_class(path):
    return path.parent.name


def make_classifier(correct_count):
    return lambda path: "ba"["ab".index(path.parent.name) ^ (int(path.stem) < correct_count)]


def write_voc(root, diseased_count, healthy_count=0):
    for index in range(diseased_count + healthy_count):
        write_voc_pair(root, str(index), None if index < diseased_count else "")
    return root


def compute_exact_lower_bound(count):
    return stats.binomtest(count, count).proportion_ci().low


@pytest.fixture
def masks(tmp_path):
    """Eight leaves of 2,000 pixels, with a severity of twice their index, in percent."""
    for index in range(8):
        mask = np.zeros((48, 64), np.uint8)
        mask[:40, :50] = 1
        mask[:40, :index] = 2
        write_image(tmp_path / f"{index}.png")
        Image.fromarray(mask).save(tmp_path / f"{index}_mask.png")
    return MaskDataModule(tmp_path, lesion=2)


@pytest.mark.usefixtures("no_figures")
def test_metrics_are_withheld_below_minimum_group_count(tmp_path):
    report = evaluate(detect_lesion, VOCDataModule(write_voc(tmp_path, 10)))
    reported = {name for name, value in report.metrics.items() if not math.isnan(value)}
    counts = {"samples", "groups", "excluded_duplicates"}
    assert reported == counts | {"score_threshold", "seconds_per_photo"}
    assert math.isnan(report.per_class["rust"]["ap_50"]) and report.raw_metrics["map_50"] == 1
    assert "cross_validate" in repr(report) and "1.000" not in repr(report)
    comparison = compare([report, report])
    assert np.isnan(comparison.figures["model 1"]["map_50"]).all()
    assert "cross_validate" in repr(comparison)
    report.save("out")
    assert json.loads(Path("out/report.json").read_bytes())["metrics"]["map_50"] is None
    assert "cross_validate" in Path("out/report.html").read_text("utf-8")


def test_minimum_group_count_uses_metric_support(tmp_path):
    one_diseased = VOCDataModule(write_voc(tmp_path / "boxes", 1, 9), **ALL_TEST)
    metrics = evaluate(detect_lesion, one_diseased, score_threshold=0.5).metrics
    assert math.isnan(metrics["map_50"]) and metrics["precision"] == pytest.approx(0.1)
    root = write_class_directories(tmp_path / "classes", a=6, b=6)
    two_plants = ImageFolderDataModule(root, groups=get_true_class, **ALL_TEST)
    assert math.isnan(evaluate(get_true_class, two_plants).metrics["accuracy"])
    report = evaluate(get_true_class, ImageFolderDataModule(root, **ALL_TEST))
    subsets = report.by(lambda path: path.stem == "0")
    assert math.isnan(subsets["True"].metrics["accuracy"])
    assert subsets["False"].metrics["accuracy"] == 1


def test_perfect_detector_has_exact_binomial_lower_bound(tmp_path):
    data = VOCDataModule(write_voc(tmp_path, 10), **ALL_TEST)
    report = evaluate(detect_lesion, data, score_threshold=0.5)
    bound = compute_exact_lower_bound(10)
    for name in ("map_50", "map", "precision", "recall", "f1"):
        assert report.intervals[name] == pytest.approx((bound, 1))
    no_detections = evaluate(detect_lesion, data, score_threshold=1)
    assert no_detections.intervals["recall"] == pytest.approx((0, 1 - bound))
    difference = compare([report, report]).differences["model 2"]["map_50"]
    assert difference == pytest.approx((0, bound - 1, 1 - bound))


def test_rare_class_lowers_bound_of_class_mean(tmp_path):
    data = ImageFolderDataModule(write_class_directories(tmp_path, a=20, b=2), **ALL_TEST)
    intervals = evaluate(get_true_class, data).intervals
    assert intervals["accuracy"][0] == pytest.approx(compute_exact_lower_bound(22))
    expected = (1 + compute_exact_lower_bound(2)) / 2
    assert intervals["balanced_accuracy"][0] == pytest.approx(expected)


def test_perfect_severity_has_no_zero_width_interval(masks):
    intervals = evaluate(lambda path: 2 * int(path.stem), masks).intervals
    assert intervals["concordance"] == pytest.approx((compute_exact_lower_bound(8), 1))
    assert np.isnan(intervals["mean_error"]).all()


def test_nan_severity_is_reported_as_missed(masks):
    report = evaluate(lambda path: math.nan if path.stem == "7" else 2 * int(path.stem) + 1, masks)
    expected = {"missed": 1, "leaf_recall": 7 / 8, "mean_error": 1, "bias": 1}
    assert {name: report.metrics[name] for name in expected} == pytest.approx(expected)
    assert "Leaves missed: 1" in repr(report)
    assert report.scores.draw_error(7)[1] == "14.0%, missed"
    assert "leaf_recall" in repr(compare([report, report]))
    evaluate(lambda _: math.nan, masks).save("all_missed")
    metrics = json.loads(Path("all_missed/report.json").read_bytes())["metrics"]
    assert (metrics["missed"], metrics["mean_error"]) == (8, None)


def test_intervals_over_two_seeds_are_clipped_to_metric_range(tmp_path):
    data = ImageFolderDataModule(write_class_directories(tmp_path, a=10, b=10), **ALL_TEST)
    low_accuracy, high_accuracy = (
        [evaluate(make_classifier(n), data) for n in ns] for ns in ((0, 3), (7, 10))
    )
    comparison = compare({"low": low_accuracy, "high": high_accuracy})
    assert comparison.figures["low"]["accuracy"][:2] == pytest.approx((0.15, 0))
    for estimates in comparison.figures.values():
        assert all(0 <= e.low <= e.value <= e.high <= 1 for e in estimates.values())
    assert all(-1 <= e.low < e.high <= 1 for e in comparison.differences["high"].values())
    assert not comparison.differences["high"]["accuracy"].is_clear


def test_missing_test_split_raises_with_alternatives(tmp_path):
    write_voc(tmp_path / "train", 2)
    write_voc(tmp_path / "val", 5)
    data = VOCDataModule(tmp_path)
    with pytest.raises(DataError, match=r'split="val".*cross_validate'):
        evaluate(detect_lesion, data)
    report = evaluate(detect_lesion, data, "val")
    assert report.metrics["map_50"] == 1 and "optimistic" in repr(report)


def test_report_counts_excluded_duplicates(tmp_path):
    for split, seeds in {"train": (0, 1), "val": (2,), "test": (0, 1, 3, 4, 5)}.items():
        for seed in seeds:
            write_voc_pair(tmp_path / split, f"{split}{seed}", seed=seed)
    report = evaluate(detect_lesion, VOCDataModule(tmp_path))
    assert (report.metrics["excluded_duplicates"], report.metrics["samples"]) == (2, 3)
    assert "2 of 5 test samples" in repr(report)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"score_threshold": 50}, LeafspotError),
        ({"score_threshold": -0.1}, LeafspotError),
        ({"score_threshold": math.nan}, LeafspotError),
        ({"split": None}, LeafspotError),
        ({"split": "valid"}, LeafspotError),
        ({"by": "weather"}, TypeError),
        ({"score_treshold": 0.5}, TypeError),
    ],
)
def test_error_names_invalid_argument(data, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        evaluate(detect_lesion, data, **arguments)
