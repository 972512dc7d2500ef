"""Round trips through every format, and readers under corrupt input."""

import functools
import json
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from helpers import get_labels_by_stem, write_file, write_image
from hypothesis import given, settings
from hypothesis import strategies as st

import leafspot
from leafspot import DataError, Detections, Sample, write_labels

READERS = {
    "voc": leafspot.VOCDataModule,
    "coco": leafspot.COCODataModule,
    "yolo": leafspot.YOLODataModule,
    "labelme": leafspot.LabelMeDataModule,
}
NAMES = ["=1+1", "<b> & $x$", "no", "锈病"]
pytestmark = pytest.mark.parametrize("format", READERS)

ANNOTATION_ROWS = st.lists(
    st.tuples(
        *(st.integers(10, 300), st.integers(0, 200), st.integers(5, 300), st.integers(5, 200)),
        st.integers(0, 3),
        st.booleans(),
    ),
    max_size=6,
    unique_by=lambda row: row[:4],
)


def make_sample(path, annotation_rows):
    rows = torch.tensor(annotation_rows, dtype=torch.float32).reshape(-1, 6)
    boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1) / 10
    return Sample(write_image(path), (64, 48), boxes, rows[:, 4].long(), rows[:, 5] > 0, NAMES)


@settings(max_examples=15)
@given(photos=st.lists(ANNOTATION_ROWS, min_size=1, max_size=3))
def test_write_and_read_round_trip(format, photos):
    with tempfile.TemporaryDirectory() as directory:
        written = [
            make_sample(Path(directory, f"in/{n}/a.jpg"), annotation_rows)
            for n, annotation_rows in enumerate(photos)
        ]
        with warnings.catch_warnings(record=True, action="always") as error_info:
            write_labels(written, Path(directory, "out"), format)
        assert len(error_info) == (format == "yolo" and any(s.difficult.any() for s in written))
        data = READERS[format](Path(directory, "out"), unlabelled="healthy")
        for before, after in zip(written, data.samples(), strict=True):
            assert after.names == before.names
            torch.testing.assert_close(after.boxes, before.boxes, atol=1e-4, rtol=0)
            assert format == "yolo" or torch.equal(after.difficult, before.difficult)


def test_every_format_gives_the_same_samples_and_splits(tmp_path, data, format):
    data.write(tmp_path / "split", format)
    write_labels(data.samples(), tmp_path / "pooled", format)
    for reloaded in (READERS[format](tmp_path / name) for name in ("split", "pooled")):
        assert reloaded.class_names == data.class_names
        for split in ("train", "val", "test"):
            for a, b in zip(reloaded.samples(split), data.samples(split), strict=True):
                assert (a.path.name, a.names) == (b.path.name, b.names)
                torch.testing.assert_close(a.boxes, b.boxes)


def test_write_labels_needs_overwrite_to_replace_files(tmp_path, format):
    def make_detections(stem, x):
        boxes, labels = torch.tensor([[x, 8.0, 32, 24]]), torch.tensor([0])
        return Detections(
            tmp_path / f"{stem}.jpg", (64, 48), ["rust"], boxes, torch.ones(1), labels
        )

    for stem in "ab":
        write_image(tmp_path / f"{stem}.jpg")
    write_labels([make_detections("b", 8)], tmp_path, format)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(DataError, match="overwrite=True"):
        write_labels([make_detections("a", 16), make_detections("b", 16)], tmp_path, format)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    write_labels(
        [make_detections("a", 16), make_detections("b", 16)], tmp_path, format, overwrite=True
    )
    assert get_labels_by_stem(READERS[format](tmp_path))["b"] == [("rust", [16, 8, 32, 24])]


@functools.cache
def make_dataset_files(format):
    """Return the files of a dataset with one photo: a box, a polygon and a mask."""
    with tempfile.TemporaryDirectory() as directory:
        sample = make_sample(
            Path(directory, "a.jpg"), [(100, 80, 200, 120, n, 0) for n in range(3)]
        )
        mask = leafspot.RunLengthMask.from_crop(torch.eye(3), (12, 9), sample.size)
        sample.segmentations = [None, leafspot.Polygon([(10, 8, 30, 8, 30, 20)]), mask]
        write_labels({"train": [sample]}, root := Path(directory, "out"), format)
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.*")}


def assert_valid_samples_or_data_error(format, corrupt_files):
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        for name, content in make_dataset_files(format).items():
            write_file(Path(directory, "out", name), content)
        corrupt_files(sorted(p for p in Path(directory, "out").rglob("*.*")))
        try:
            samples = READERS[format](Path(directory, "out")).samples()
        except DataError as error:
            assert directory in str(error)
            return
        for sample in samples:
            assert len(sample.rasterise_masks()) == len(sample.boxes)
            assert (sample.boxes[:, 2:] > sample.boxes[:, :2]).all()
            assert sample.boxes.ge(0).all() and sample.boxes.le(torch.tensor(sample.size * 2)).all()


@settings(max_examples=50)
@given(strategy_data=st.data())
def test_corrupt_bytes_give_valid_samples_or_data_error(format, strategy_data):
    def corrupt_files(files):
        path = files[strategy_data.draw(st.integers(0, 11)) % len(files)]
        content = path.read_bytes()
        start = strategy_data.draw(st.integers(0, 1000)) * len(content) // 1000
        inserted_bytes = strategy_data.draw(
            st.binary(max_size=4) | st.sampled_from([b"-", b"e99", b"nan", b"[", b"\n"])
        )
        write_file(
            path,
            content[:start]
            + inserted_bytes
            + content[start + strategy_data.draw(st.integers(0, 12)) :],
        )

    assert_valid_samples_or_data_error(format, corrupt_files)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(max_examples=50)
@given(strategy_data=st.data())
def test_arbitrary_json_gives_valid_samples_or_data_error(format, strategy_data):
    def replace_random_node(node):
        if (
            not (isinstance(node, dict | list) and node)
            or strategy_data.draw(st.integers(0, 5)) == 5
        ):
            return strategy_data.draw(VALUES)
        key = strategy_data.draw(
            st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
        )
        node[key] = replace_random_node(node[key])
        return node

    def corrupt_files(files):
        path = next(p for p in files if p.suffix != ".jpg")
        document = (
            json.loads(path.read_text())
            if path.suffix == ".json"
            else {"names": ["rust"], "train": "train"}
        )
        write_file(path, json.dumps(replace_random_node(document)))  # JSON is YAML too

    assert_valid_samples_or_data_error(format, corrupt_files)
