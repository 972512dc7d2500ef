"""Label writers on a full disk and when killed, and YOLO output as other tools read it."""

import base64
import errno
import itertools
import os
from pathlib import Path

import pytest
import yaml
from helpers import get_labels_by_stem, write_file, write_image, write_voc_pair

from leafspot import (
    DataError,
    LabelMeDataModule,
    VOCDataModule,
    YOLODataModule,
    make_synthetic_leaves,
    write_labels,
)


def fail_on_call(monkeypatch, method, call_index):
    """Make one call of a `Path` method fail; `write_bytes` leaves a truncated file."""
    original, calls = getattr(Path, method), itertools.count()

    def replacement(path, argument):
        if next(calls) != call_index:
            return original(path, argument)
        if method == "write_bytes":
            original(path, b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, method, replacement)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    for stem in "abc":
        write_voc_pair(tmp_path / "in", stem)
    return VOCDataModule(tmp_path / "in")


@pytest.mark.parametrize("format", ["voc", "coco", "yolo", "labelme"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_full_disk_changes_no_file(tmp_path, monkeypatch, source, format, overwrite):
    if overwrite:
        source.write(tmp_path / "out", format)
    before = read_files(tmp_path)
    for sample in source.samples():
        sample.boxes += 1
    fail_on_call(monkeypatch, "write_bytes", 1)
    with pytest.raises(OSError, match="No space"):
        source.write(tmp_path / "out", format, overwrite=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("call_index", [0, 3, 6])
def test_write_interrupted_after_commit_is_completed_on_read(
    tmp_path, monkeypatch, source, call_index
):
    fail_on_call(monkeypatch, "move", call_index)
    with pytest.raises(OSError, match="No space"):
        write_labels(source.samples(), tmp_path / "out", "yolo")
    actual = get_labels_by_stem(YOLODataModule(tmp_path / "out"))
    assert actual == get_labels_by_stem(source)


def test_synthetic_leaves_are_written_atomically(tmp_path, monkeypatch):
    fail_on_call(monkeypatch, "write_bytes", 2)
    with pytest.raises(OSError, match="No space"):
        make_synthetic_leaves(tmp_path, 4, size=96)
    assert not read_files(tmp_path)
    assert len(VOCDataModule(make_synthetic_leaves(tmp_path, 4, size=96)).samples()) == 4


def test_embedded_photo_is_extracted_atomically(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFSPOT_CACHE", str(tmp_path / "cache"))
    content = base64.b64encode(write_image(tmp_path / "a.jpg").read_bytes()).decode()
    shapes = [{"label": "rust", "points": [(2, 2), (9, 9)]}]
    write_file(tmp_path / "in/a.json", {"shapes": shapes, "imageData": content})
    fail_on_call(monkeypatch, "write_bytes", 0)
    with pytest.raises(DataError, match="No space"):
        LabelMeDataModule(tmp_path / "in")
    assert not read_files(tmp_path / "cache")


@pytest.mark.parametrize("output", ["out", "images/out", "in"])
def test_ultralytics_and_labelimg_find_written_yolo_labels(tmp_path, output):
    for plot, stem in itertools.product(("plotA", "plotB"), "abc"):
        write_voc_pair(tmp_path / "in" / plot / "images", stem)
    data, root = VOCDataModule(tmp_path / "in"), tmp_path / output
    if output == "in":
        write_labels(data.samples(), root, "yolo")
    else:
        data.write(root, "yolo")
        settings = yaml.safe_load((root / "data.yaml").read_text())
        assert (root / settings["train"]).is_dir() and (root / settings["val"]).is_dir()
    photos = list(root.rglob("*.jpg"))
    assert len(photos) == 6
    for path in photos:  # Ultralytics' rule, then LabelImg's
        path_segments = str(path.with_suffix(".txt")).rsplit(f"{os.sep}images{os.sep}", 1)
        label = Path(f"{os.sep}labels{os.sep}".join(path_segments))
        assert label.read_text().startswith("0 ")
        assert label.with_name("classes.txt").read_text() == "rust\n"
    assert [sample.names for sample in YOLODataModule(root).samples()] == [["rust"]] * 6
