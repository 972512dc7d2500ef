import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    list_stems,
    make_image,
    make_voc_object,
    write_class_directories,
    write_image,
    write_voc_pair,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from leafspot import DataError, ImageFolderDataModule, VOCDataModule
from leafspot.data.catalog.splits import assign_splits


def get_split_by_path(data):
    return {s.path: split for split in ("train", "val", "test") for s in data.samples(split)}


def test_splits_are_stratified_and_seeded(tmp_path):
    write_class_directories(tmp_path, rust=40, blight=10)
    data = ImageFolderDataModule(tmp_path)
    assert data.audit().counts == {
        "blight": {"train": 8, "val": 1, "test": 1},
        "rust": {"train": 32, "val": 4, "test": 4},
    }
    assert get_split_by_path(data) == get_split_by_path(ImageFolderDataModule(tmp_path))
    assert get_split_by_path(data) != get_split_by_path(ImageFolderDataModule(tmp_path, seed=1))


def test_healthy_photos_are_in_every_split(tmp_path):
    for index in range(20):
        write_voc_pair(tmp_path, index, make_voc_object() * (index % 2))
    data = VOCDataModule(tmp_path)
    assert [sum(not len(s.boxes) for s in data.samples(x)) for x in ("train", "val", "test")] == [
        8,
        1,
        1,
    ]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3)), min_size=1), st.integers(2, 5))
def test_assign_splits_preserves_groups_and_fills_every_split(rows, count):
    items = [
        SimpleNamespace(
            group=group,
            sample=SimpleNamespace(names=[str(label)]),
            digest=bytes([index % 256]),
        )
        for index, (group, label) in enumerate(rows)
    ]
    split_indices = assign_splits(items, [1] * count, 0, require_train_classes=False)
    groups = {item.group for item in items}
    assert len(
        {(item.group, index) for item, index in zip(items, split_indices, strict=True)}
    ) == len(groups)
    assert len(set(split_indices)) == min(count, len(groups))


def test_exact_resized_and_transposed_duplicates_share_split(tmp_path):
    write_class_directories(tmp_path, rust=12)
    original, directory = make_image(99, (320, 240)), tmp_path / "rust"
    original.save(directory / "copy.png")
    shutil.copy(directory / "copy.png", directory / "copy exact.png")
    original.resize((160, 160)).save(directory / "copy small.jpg", quality=40)
    for transpose in Image.Transpose:
        original.transpose(transpose).save(directory / f"copy {transpose.name}.jpg")
    for character in ("a", "b"):
        write_image(directory / f"leaf_jpg.rf.{character * 32}.jpg")
    data = ImageFolderDataModule(tmp_path)
    actual = [[path.name[:4] for path in paths] for paths in data.audit().copies]
    assert actual == [["copy"] * 10, ["leaf"] * 2]
    assert data.audit().leaks == []


def test_distinct_leaves_on_plain_background_are_not_grouped(tmp_path):
    (tmp_path / "rust").mkdir()
    for x, y in itertools.product((70, 90, 110), (100, 118)):  # one outline; only a spot differs
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).ellipse((30, 80, 226, 176), "green")
        ImageDraw.Draw(image).ellipse((x, y, x + 9, y + 9), "orange")
        image.save(tmp_path / f"rust/{x} {y}.jpg")
    for seed in range(4):
        noise = np.random.default_rng(seed).integers(0, 256, (640, 640, 3), dtype=np.uint8)
        Image.fromarray(noise).save(tmp_path / f"rust/noise {seed}.jpg")
    assert ImageFolderDataModule(tmp_path).audit().copies == []


def test_leak_in_predefined_splits_is_reported_and_not_scored(tmp_path):
    for split, stem, seed in [
        ("train", "a", 1),
        ("val", "b", 2),
        ("test", "c", 1),
        ("test", "d", 3),
    ]:
        write_voc_pair(tmp_path / split, stem, seed=seed)
    data = VOCDataModule(tmp_path)
    assert data.audit().leaks == [[tmp_path / "test/c.jpg", tmp_path / "train/a.jpg"]]
    assert list_stems(data, "test") == ["c", "d"]
    assert [s.path.stem for s in data.test_dataloader().dataset.samples] == ["d"]


@pytest.mark.parametrize(
    "groups", [lambda p: int(p.stem) // 3, {f"{n}.jpg": n // 3 for n in range(18)}]
)
def test_folds_test_each_photo_once_and_preserve_groups(tmp_path, groups):
    data = ImageFolderDataModule(
        write_class_directories(tmp_path, rust=18, blight=18), groups=groups
    )
    folds = data.folds(3)
    test_paths = [sample.path for fold in folds for sample in fold.samples("test")]
    assert sorted(test_paths) == sorted(sample.path for sample in data.samples())
    for module in (data, *folds):
        assert (
            len({(int(p.stem) // 3, split) for p, split in get_split_by_path(module).items()}) == 6
        )
        assert set(get_split_by_path(module).values()) == {"train", "val", "test"}
    with pytest.raises(DataError, match="6 independent groups"):
        data.folds(7)


def test_groups_error_names_missing_photo(tmp_path):
    with pytest.raises(DataError, match=r"1\.jpg: has no row in groups"):
        ImageFolderDataModule(write_class_directories(tmp_path, rust=2), groups={"0": "plot A"})


def test_single_group_class_is_assigned_to_train(tmp_path):
    write_class_directories(tmp_path, rust=4, blight=4, smut=4)
    data = ImageFolderDataModule(tmp_path, groups=lambda path: path.parent.name)
    assert len(data.samples("train")) == 12
