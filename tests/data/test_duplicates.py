import json
import os
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import make_voc_object, write_class_directories, write_image, write_voc_pair
from PIL import Image, ImageEnhance, ImageOps

from leafspot import (
    COCODataModule,
    DataError,
    DataWarning,
    ImageFolderDataModule,
    VOCDataModule,
    evaluate,
    load_model,
)
from leafspot.data.catalog import metadata
from leafspot.data.duplicates import search
from leafspot.data.modules import base
from leafspot.images.fingerprints import (
    deserialise_fingerprints,
    make_fingerprints,
    merge_fingerprints,
    serialise_fingerprints,
)

BILINEAR = Image.Resampling.BILINEAR


def make_texture(seed, size=(240, 180)):
    """Return an image with detail at several scales, unrelated to that of any other seed."""
    rng = np.random.default_rng(seed)
    layers = [cv2.resize(rng.normal(0, 22, (n, n, 3)), size, interpolation=2) for n in (6, 15, 40)]
    return Image.fromarray((110 + sum(layers)).clip(0, 255).astype(np.uint8))


def warp_elastically(image):
    y, x = np.indices(image.size[::-1], np.float32)
    maps = (x + 5 * np.sin(y / 28), y + 4 * np.sin(x / 36))
    return Image.fromarray(cv2.remap(np.array(image), *maps, 1, borderMode=cv2.BORDER_REFLECT))


EDITS = {
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "grey": ImageOps.grayscale,
    "trimmed": lambda image: ImageOps.crop(image, 4),
    "cropped": lambda image: image.crop((50, 30, 220, 160)),
    "letterboxed": lambda image: ImageOps.pad(image, (320, 320), color=(114, 114, 114)),
    "shrunk": lambda image: ImageOps.contain(image, (128, 128)),
    "stretched": lambda image: ImageOps.flip(image).resize((150, 300)),
    "rotated": lambda image: image.rotate(37, BILINEAR),
    "mirrored": lambda image: ImageOps.mirror(image).rotate(200, BILINEAR, expand=True),
    "warped": warp_elastically,
}


def save_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for name, image in images.items():
        image.save(directory / f"{name}.jpg", quality=85)


def get_groups(data):
    return sorted(sorted(path.stem for path in paths) for paths in data.audit().copies)


def make_fitted_model(root):
    """Return a mock of a model that was fitted on `root`, saved and reloaded."""
    fingerprints = ImageFolderDataModule(root, split=(1, 0, 0)).dataset("train").info.fingerprints
    saved = json.dumps(serialise_fingerprints(fingerprints))
    assert len(saved) < 2100 * len(fingerprints)
    return SimpleNamespace(fit_fingerprints={"train": deserialise_fingerprints(json.loads(saved))})


def get_scored_stems(root, model):
    entries = ImageFolderDataModule(root, split=(0, 0, 1)).held_out("test", model)
    return sorted(entry.sample.path.stem for entry in entries)


@pytest.fixture(scope="module")
def edited_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("edited")
    originals = {name: make_texture(seed) for seed, name in enumerate(EDITS)}
    save_images(root / "first/rust", originals)
    save_images(root / "second/rust", {name: EDITS[name](originals[name]) for name in EDITS})
    save_images(root / "second/rust", {f"new{seed}": make_texture(seed) for seed in (50, 51)})
    return root


def test_edited_duplicates_are_grouped(edited_root, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(edited_root / name / "rust", tmp_path / "rust" / name)
    data = ImageFolderDataModule(tmp_path)
    assert get_groups(data) == sorted([name, name] for name in EDITS)
    assert data.audit().leaks == []


def test_edited_duplicates_in_another_directory_are_not_scored(edited_root):
    with pytest.warns(DataWarning, match="10 of 12 test"):
        actual = get_scored_stems(edited_root / "second", make_fitted_model(edited_root / "first"))
    assert actual == ["new50", "new51"]


def test_overlapping_crops_are_not_scored_and_are_logged_once(tmp_path, monkeypatch):
    scene, messages = make_texture(0, (400, 300)), []
    monkeypatch.setattr(base, "rank_zero_info", messages.append)
    save_images(tmp_path / "train/rust", {"left": scene.crop((0, 0, 260, 200))})
    save_images(tmp_path / "val/rust", {"other": make_texture(1)})
    images = {"right": scene.crop((80, 50, 340, 250)).rotate(90, expand=True)}
    save_images(tmp_path / "test/rust", images | {"new": make_texture(2)})
    with warnings.catch_warnings(action="error"):
        data = ImageFolderDataModule(tmp_path)
        assert [entry.sample.path.stem for entry in data.held_out("test")] == ["new"]
    assert len(messages) == 1 and messages[0].startswith("1 of 2 test photos")


def test_many_exact_duplicates_do_not_hide_resized_duplicates(tmp_path):
    for seed in range(4):
        image = make_texture(seed, (120, 90))
        for scale, resized in enumerate((image, image.resize((80, 60)))):
            poses = [resized, *map(resized.transpose, Image.Transpose)]
            images = {f"{seed} {scale} {index}": pose for index, pose in enumerate(poses)}
            save_images(tmp_path / "rust", images)
    groups = get_groups(ImageFolderDataModule(tmp_path))
    assert [[stem[0] for stem in group] for group in groups] == [[s] * 16 for s in "0123"]


def test_distinct_leaves_on_textured_background_are_not_grouped(tmp_path):
    mask = Image.fromarray(
        cv2.ellipse(np.zeros((180, 240), "u1"), ((120, 90), (120, 60), 20), 255, -1)
    )
    for seed in range(6):
        image = Image.composite(make_texture(seed), make_texture(99), mask)
        save_images(tmp_path / "rust" / f"part{seed % 2}" / "rust", {str(seed): image})
    assert get_groups(ImageFolderDataModule(tmp_path)) == []
    model = make_fitted_model(tmp_path / "rust/part0")
    assert get_scored_stems(tmp_path / "rust/part1", model) == ["1", "3", "5"]


def test_blank_and_tiny_photos_are_duplicates_only_if_equal(tmp_path):
    sizes = [(1, 1), (2, 3), (9, 9), (5000, 1), (3, 900), (64, 64)]
    for index, size in enumerate(sizes):
        images = {f"{index}{c}": Image.new("RGB", size, c) for c in ("red", "green", "#008000")}
        save_images(tmp_path / "rust", images | {f"{index}": make_texture(index, size)})
    expected = [[f"{index}#008000", f"{index}green"] for index in range(len(sizes))]
    assert get_groups(ImageFolderDataModule(tmp_path)) == expected


@pytest.mark.parametrize("directories", [("rust", "smut"), ("train/rust", "test/rust")])
def test_unrelated_photos_with_equal_roboflow_name_are_kept(tmp_path, directories):
    for index, directory in enumerate(directories):
        for stem in range(3):
            write_image(tmp_path / directory / f"{stem}_jpg.rf.{str(index) * 32}.jpg")
    data = ImageFolderDataModule(tmp_path, split=(1, 0, 1))
    assert get_groups(data) == [] and len(data.held_out("test")) == len(data.samples("test")) > 1


@pytest.mark.parametrize("split", ["train", "test"])
def test_constructor_warns_of_class_absent_from_split(tmp_path, split):
    for name in ("train", "val", "test"):
        write_class_directories(tmp_path / name, rust=2, **{} if name == split else {"smut": 2})
    with pytest.warns(DataWarning, match=rf"{split} split .* \['smut'\]") as recorded_warnings:
        ImageFolderDataModule(tmp_path)
    assert len(recorded_warnings) == 1


def test_constructor_warns_of_class_with_only_leaked_test_photos(tmp_path):
    for name in ("train", "val", "test"):
        write_image(
            write_class_directories(tmp_path / name, rust=2) / "smut/0.jpg", seed=int(name == "val")
        )
    with pytest.warns(DataWarning, match=r"test split .* \['smut'\]"):
        ImageFolderDataModule(tmp_path)


def test_constructor_warns_of_duplicates_with_conflicting_labels(tmp_path):
    save_images(tmp_path / "classes/rust", {"a": make_texture(0)})
    save_images(tmp_path / "classes/smut", {"b": EDITS["rotated"](make_texture(0))})
    with pytest.warns(DataWarning, match=r"different classes.*a\.jpg and .*b\.jpg"):
        ImageFolderDataModule(tmp_path / "classes")
    for stem, name in (("a", "rust"), ("b", "smut")):
        write_voc_pair(tmp_path / "boxes", stem, make_voc_object(name), seed=0)
    with pytest.warns(DataWarning, match=r"different classes.*a\.jpg and .*b\.jpg"):
        VOCDataModule(tmp_path / "boxes")


def test_photo_modified_after_construction_raises_data_error(tmp_path):
    paths = [write_voc_pair(tmp_path, stem) for stem in "abc"]
    data = VOCDataModule(tmp_path, split=(0, 0, 1))
    os.utime(paths[0], (0, 0))
    assert len(data.dataset("test")) == 3
    Image.open(paths[1]).resize((128, 96)).save(paths[1])
    paths[2].unlink()
    for action in (data.test_dataloader, lambda: evaluate(lambda path: None, data)):
        with pytest.raises(
            DataError, match=r"(?s)b\.jpg: was changed.*c\.jpg: was changed"
        ) as error:
            action()
        assert "a.jpg" not in str(error.value)


def test_disk_cache_skips_decoding_and_search_and_tolerates_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFSPOT_CACHE", str(tmp_path / "cache"))
    root = write_class_directories(tmp_path / "photos", rust=3)
    ImageOps.mirror(Image.open(root / "rust/0.jpg")).save(root / "rust/copy.png")
    assert get_groups(ImageFolderDataModule(root)) == [["0", "copy"]]
    with monkeypatch.context() as patch:
        patch.delattr(metadata, "open_photo")
        patch.delattr(search, "_group_duplicates")
        assert get_groups(ImageFolderDataModule(root)) == [["0", "copy"]]
    for corrupt in (
        lambda b: b[: len(b) // 2],
        lambda b: b[:200] + bytes(50) + b[250:],
        lambda b: b"",
    ):
        for path in (tmp_path / "cache").iterdir():
            path.write_bytes(corrupt(path.read_bytes()))
        assert get_groups(ImageFolderDataModule(root)) == [["0", "copy"]]
    write_image(root / "rust/copy.png")
    assert get_groups(ImageFolderDataModule(root)) == []


def test_format_1_and_current_fingerprints_both_exclude_photos(dataset_root):
    fingerprints = load_model(
        Path(__file__).parent.parent / "format_1/models/detector.ckpt"
    ).fit_fingerprints
    data = VOCDataModule(dataset_root, split=(0, 0, 1))
    with pytest.warns(DataWarning, match="27 of 30 test"):
        remaining = data.held_out("test", SimpleNamespace(fit_fingerprints=fingerprints))
    merged = merge_fingerprints(
        [
            *fingerprints.values(),
            make_fingerprints(metadata.stack_features([remaining[0].metadata])),
        ]
    )
    fingerprints = {"train": deserialise_fingerprints(serialise_fingerprints(merged))}
    with pytest.warns(DataWarning, match="28 of 30 test"):
        assert (
            data.held_out("test", SimpleNamespace(fit_fingerprints=fingerprints)) == remaining[1:]
        )


def test_real_duplicates_are_grouped_and_distinct_leaves_are_not(real_data):
    data = COCODataModule(real_data / "rice-roboflow")
    assert sum(data.catalog.find_leaks("val") + data.catalog.find_leaks("test")) >= 56
    with warnings.catch_warnings(action="error"):
        assert sum(VOCDataModule(real_data / "rice-lesions").catalog.find_leaks("test")) >= 18
    assert VOCDataModule(real_data / "coffee").audit().copies == []
