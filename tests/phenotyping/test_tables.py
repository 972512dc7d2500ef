import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import GREEN, PAPER, StubDetector, make_ellipse_mask, make_synthetic_image

from leafspot import (
    DataError,
    DataWarning,
    Detections,
    LeafspotError,
    SeverityEstimator,
    summarise,
    to_csv,
    to_table,
)


def make_detections(path, count=1, name="rust"):
    boxes = torch.tensor([[1.0, 2, 3, 4]] * count).reshape(-1, 4)
    return Detections(
        Path(path), (9, 9), [name], boxes, torch.ones(count), torch.zeros(count).long()
    )


def test_to_csv_writes_every_photo_and_escapes_formulas():
    to_csv([make_detections("=a.jpg", 2, "@锈病"), make_detections("b.jpg", 0)], "out/all.csv")
    rows = list(csv.reader(Path("out/all.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0] == ["path", "name", "score", "x1", "y1", "x2", "y2"]
    assert rows[1] == rows[2] == ["'=a.jpg", "'@锈病", "1.0", "1.0", "2.0", "3.0", "4.0"]
    assert rows[3] == ["b.jpg", *[""] * 6]


def test_join_matches_photo_name_variants():
    results = [
        make_detections(p) for p in ("d1/IMG_1.JPG", "d2/IMG_1.JPG", "d2/é.jpg", "d2/007.jpg")
    ]
    names = ["d2\\img_1.jpg", "d1/IMG_1 ", 7.0, "e\u0301"]
    table = to_table(results, pd.DataFrame({"photo": names, "plot": list("BADC")}, [5, 5, 5, 5]))
    assert table["plot"].tolist() == list("ABCD")


def test_join_renames_conflicting_column():
    table = to_table([make_detections("a.jpg")], pd.DataFrame({"photo": ["a"], "score": [7]}))
    assert table[["score", "score (yours)"]].values.tolist() == [[1, 7]]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a"], "shares a row"),
        (["x/a", "y/a", "y/a"], "2 rows"),
        (["x/a"], r"y.a\.jpg: has no row"),
    ],
)
def test_join_rejects_ambiguous_or_missing_rows(names, cause):
    with pytest.raises(DataError, match=cause):
        to_table(
            [make_detections("x/a.jpg"), make_detections("y/a.jpg")], pd.DataFrame({"photo": names})
        )


def test_join_warns_of_unmatched_rows():
    with pytest.warns(DataWarning, match="first: b"):
        to_table([make_detections("a.jpg")], pd.DataFrame({"file": ["a", "b"]}), on="file")


@pytest.mark.parametrize("header", ["Photo", " PHOTO ", "\ufeffphoto"])
def test_join_ignores_case_and_spaces_in_header(header):
    table = to_table([make_detections("a.jpg")], pd.DataFrame({header: ["a"], "plot": ["A"]}))
    assert table["plot"].tolist() == ["A"]


def test_join_keeps_leaf_column_and_missing_leaf_is_nan():
    leaf = make_synthetic_image(
        (64, 64), PAPER, (make_ellipse_mask((64, 64), (8, 8, 56, 50)), GREEN)
    )
    background = make_synthetic_image((64, 64), PAPER)
    results = SeverityEstimator(StubDetector()).predict([leaf, leaf, background])
    plan = pd.DataFrame({"photo": [0, 1, 2], "leaf": ["flag", "F2", "F2"], "lesions": "few"})
    table = to_table(results, plan)
    assert table["leaf_number"].tolist() == [1, 1, 0]
    assert table.loc[2, ["percent", "lesions", "leaf_area_px"]].isna().all()
    summary = summarise(table, "leaf")[["leaf", "leaves", "unmeasured"]]
    assert summary.values.tolist() == [["F2", 1, 1], ["flag", 1, 0]]
    with pytest.raises(DataError, match="ambiguous"):
        summarise(table, "lesions")


@pytest.mark.parametrize("header", ["Leaf", "leaf "])
def test_join_recognises_leaf_header_variants(header):
    results = SeverityEstimator(StubDetector()).predict(make_synthetic_image((32, 32), GREEN))
    table = to_table(results, pd.DataFrame({"photo": [0], header: ["flag"]}))
    assert summarise(table, "leaf")["leaf"].tolist() == ["flag"]


def test_skipped_arrays_do_not_shift_joined_rows():
    model = SeverityEstimator(StubDetector())
    valid, invalid = make_synthetic_image((32, 32), GREEN), np.zeros(3)
    plan = pd.DataFrame({"photo": [0, 1, 2], "plot": list("ABC")})
    with pytest.warns(DataWarning):
        table = to_table(model.predict([valid, invalid, valid], on_error="skip"), plan)
        separate = [
            r for photo in (valid, invalid, valid) for r in model.predict(photo, on_error="skip")
        ]
    assert table["plot"].tolist() == ["A", "C"]
    assert to_table(separate, plan[:2])["plot"].tolist() == ["A", "B"]
    with pytest.raises(DataError, match="in one call"):
        to_table(separate, plan)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pd.DataFrame({"x": [1]}, index=["=A"]), ["index,x", "'=A,1"]),
        (pd.DataFrame({"x": [1]}, index=[5]), ["x", "1"]),
        (pd.DataFrame({"x": [1]}, index=[["A"], [2]]), ["level_0,level_1,x", "A,2,1"]),
        (pd.Series([1], pd.Index([5], name="plot"), name="x"), ["plot,x", "5,1"]),
    ],
)
def test_to_csv_writes_index_labels(table, expected):
    to_csv(table, "a.csv")
    assert Path("a.csv").read_text("utf-8-sig").splitlines() == expected


def test_to_csv_rejects_suffix_of_other_format():
    for name in ("a.xlsx", "a.tsv", "a.parquet"):
        with pytest.raises(LeafspotError, match=r"name it \.csv"):
            to_csv([make_detections("a.jpg")], name)
    to_csv([make_detections("a.jpg")], "a.csv.gz")
    assert pd.read_csv("a.csv.gz")["path"].tolist() == ["a.jpg"]


def test_to_csv_preserves_symlink_and_permissions():
    (target := Path("private.csv")).touch(0o600)
    (link := Path("link.csv")).symlink_to(target)
    to_csv([make_detections("a.jpg")], link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert pd.read_csv(target)["path"].tolist() == ["a.jpg"]
