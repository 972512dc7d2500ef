import shutil
import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers import list_stems, write_class_directories, write_file, write_image, write_voc_pair
from PIL import Image, ImageOps

from leafspot import (
    DataError,
    DataWarning,
    ImageFolderDataModule,
    MaskDataModule,
    VOCDataModule,
    YOLODataModule,
)

SPLITS = ("train", "val", "test")


def list_unlabelled_stems(data):
    return [path.stem for path in data.list_unlabelled_photos()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Ten labelled photos; a mirror image of each, and two copies of a new photo, unlabelled."""
    root = tmp_path_factory.mktemp("unlabelled")
    shutil.copy(write_image(root / "pool/new.png"), root / "pool/new copy.png")
    for index in range(10):
        path = write_voc_pair(root / "labelled", index)
        ImageOps.mirror(Image.open(path)).save(root / f"pool/{index}.png")
    return root


@pytest.fixture
def data(root):
    return VOCDataModule(root / "labelled", unlabelled_photos=root / "pool")


def test_unlabelled_photos_leave_splits_unchanged(root, data):
    reference = VOCDataModule(root / "labelled")
    assert [list_stems(data, s) for s in SPLITS] == [list_stems(reference, s) for s in SPLITS]
    assert data.photo_labels().class_names == ["rust"]  # no photo counts as healthy
    assert reference.list_unlabelled_photos() == []


def test_list_unlabelled_photos_omits_duplicates_of_val_and_test(data):
    for module in (data, *data.folds(3), data.crops(), *data.photo_labels().folds(2)):
        assert list_unlabelled_stems(module) == [*list_stems(module, "train"), "new copy", "new"]


def test_derived_module_withholds_duplicates_of_photos_that_it_lacks(data):
    train_only = data.split_like(
        VOCDataModule(replace(data.catalog, entries=data.held_out("train")))
    )
    assert train_only.samples("test") == []
    assert list_unlabelled_stems(train_only) == list_unlabelled_stems(data)


def test_audit_counts_and_groups_unlabelled_photos(data):
    audit = data.audit()
    assert audit.photos == {"train": 8, "val": 1, "test": 1} and audit.leaks == []
    assert {k: len(v) for k, v in audit.unlabelled_photos.items()} == {
        "trainable": 10,
        "withheld": 2,
    }
    expected = [[str(index)] * 2 for index in range(10)] + [["new copy", "new"]]
    assert [[path.stem for path in paths] for paths in audit.copies] == expected
    assert "Unlabelled photos" in str(audit)


def test_duplicate_of_test_group_member_is_withheld(root):
    data = VOCDataModule(
        root / "labelled", unlabelled_photos=root / "pool", groups=lambda p: int(p.stem) // 2
    )
    assert list_unlabelled_stems(data)[:-2] == list_stems(data, "train") != []


@pytest.mark.parametrize("directory", ["pool", ".", "pool/../pool"])
@pytest.mark.parametrize("data_class", [VOCDataModule, YOLODataModule, MaskDataModule])
def test_unlabelled_photos_inside_root_are_not_healthy(tmp_path, data_class, directory):
    write_voc_pair(tmp_path, "a")
    write_file(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2")
    Image.fromarray(np.pad(np.ones((24, 40), bool), 12)).save(tmp_path / "a_mask.png")
    write_image(tmp_path / "pool/b.jpg")
    options = {"lesion": []} if data_class is MaskDataModule else {"unlabelled": "healthy"}
    write_file(tmp_path / "classes.txt", "rust")
    with warnings.catch_warnings(action="error"):
        data = data_class(tmp_path, unlabelled_photos=tmp_path / directory, **options)
    assert (list_stems(data), list_unlabelled_stems(data)) == (["a"], ["b"])


def test_unlabelled_directory_inside_root_is_not_a_class(tmp_path):
    write_class_directories(tmp_path, rust=1, smut=1, pool=2)
    with warnings.catch_warnings(action="error"):
        data = ImageFolderDataModule(tmp_path, unlabelled_photos=tmp_path / "pool")
    assert (data.class_names, list_unlabelled_stems(data)) == (["rust", "smut"], ["0", "1"])


def test_unlabelled_directory_with_split_word_adds_no_class(tmp_path):
    for split in ("train", "test"):
        write_class_directories(tmp_path / split, rust=2, smut=2)
    write_image(tmp_path / "train_unlabelled/may/new.png")
    data = ImageFolderDataModule(tmp_path, unlabelled_photos=tmp_path / "train_unlabelled")
    assert (data.class_names, list_unlabelled_stems(data)) == (["rust", "smut"], ["new"])


def test_unlabelled_directory_linked_into_root_is_not_healthy(tmp_path):
    write_voc_pair(tmp_path / "root", "a")
    write_image(tmp_path / "pool/new.png")
    (tmp_path / "root/link").symlink_to(tmp_path / "pool")
    data = VOCDataModule(
        tmp_path / "root", unlabelled="healthy", unlabelled_photos=tmp_path / "pool"
    )
    assert (len(data.samples()), list_unlabelled_stems(data)) == (1, ["new"])


def test_test_directory_as_unlabelled_photos_stays_labelled(tmp_path):
    for split in SPLITS:
        write_class_directories(tmp_path / split, rust=1, smut=1)
    data = ImageFolderDataModule(tmp_path, unlabelled_photos=tmp_path / "test")
    assert len(data.samples("test")) == 2 and data.list_unlabelled_photos() == []


def test_unusable_unlabelled_photos_are_named(root, tmp_path):
    for directory, message in ((tmp_path / "absent", "absent"), (tmp_path, "unlabelled_photos=")):
        with pytest.raises(DataError, match=message):
            VOCDataModule(root / "labelled", unlabelled_photos=directory)
    write_file(tmp_path / "cut.jpg", write_image(tmp_path / "whole.jpg").read_bytes()[:-200])
    with pytest.raises(DataError, match=r"cut\.jpg"):
        VOCDataModule(root / "labelled", unlabelled_photos=tmp_path)
    with pytest.warns(DataWarning, match=r"cut\.jpg"):
        data = VOCDataModule(root / "labelled", unlabelled_photos=tmp_path, skip_bad=True)
    assert list_unlabelled_stems(data) == ["whole"]
