import numpy as np
import pytest
from helpers import (
    BROWN,
    GREEN,
    PAPER,
    compute_mask_iou,
    list_stems,
    make_ellipse_mask,
    make_synthetic_image,
    write_file,
)
from PIL import Image

from leafspot import DataError, DataWarning, MaskDataModule

SIZE = (64, 48)
LEAF, LESION = make_ellipse_mask(SIZE, (8, 4, 60, 40)), make_ellipse_mask(SIZE, (20, 12, 36, 28))
LABEL_MAP = LEAF.astype(np.uint8) + LESION
COLOURS = np.array([(0, 0, 0), (0, 176, 0), (255, 0, 0)], np.uint8)


def make_palette_mask():
    image = Image.fromarray(LABEL_MAP)
    image.putpalette(COLOURS[::-1].tobytes())
    return image


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


def write_leaf_photo(path):
    save_image(make_synthetic_image(SIZE, PAPER, (LEAF, GREEN), (LESION, BROWN)), path)


@pytest.mark.parametrize(
    ("mask", "suffix", "options", "has_lesions"),
    [
        (LEAF, ".png", {}, False),
        (LEAF * np.uint8(255), ".jpg", {}, False),
        (~LEAF * np.uint8(255), ".png", {"background": 255}, False),
        (LABEL_MAP, ".png", {}, True),
        (LABEL_MAP.astype(np.uint16), ".tif", {}, True),
        (make_palette_mask(), ".png", {}, True),
        (COLOURS[LABEL_MAP], ".png", {"lesion": (255, 0, 0)}, True),
        (COLOURS[LABEL_MAP], ".jpg", {"lesion": [(255, 0, 0), (0, 0, 255)]}, True),
        (np.dstack([0 * LABEL_MAP] * 3 + [LEAF * np.uint8(255)]), ".png", {}, False),
    ],
)
def test_masks_of_decodes_common_encodings(tmp_path, mask, suffix, options, has_lesions):
    write_leaf_photo(tmp_path / "images/a.jpg")
    save_image(mask, tmp_path / f"masks/a{suffix}")
    data = MaskDataModule(tmp_path, **options)
    leaf, lesions = data.masks_of(data.samples("test")[0])
    assert compute_mask_iou(leaf, LEAF) > (0.95 if suffix == ".jpg" else 0.9999)
    assert compute_mask_iou(lesions, LESION) > 0.8 if has_lesions else not lesions.any()


@pytest.mark.parametrize(
    "layout",
    [
        ("{s}/images/{n}.JPG", "{s}/masks/{n}.png"),
        ("images/{s}/{n}.jpg", "LeafMasks/{s}/{n}.png"),
        ("{s}/{n}.jpg", "{s}/{n}_mask.png"),
        ("{s}/{n}.jpg", "{s}/masks/{n}.jpg.png"),
        ("{s}/{n}.jpg", "{s}/masks/{n}_leaf_v2.png"),
        ("{s}/{n}.jpg", "{s}/masks/{n}m.png"),
        ("{s}/{n}.jpg", "{s}/masks/mask_{n}.png"),
        ("{s}/{n}.jpg", "{s}/{n}-annotation.png"),
        ("{s}/pictures/{n}.png", "{s}/truth/{n}.png"),
        ("segmentation_v2/{s}/{n}.jpg", "segmentation_v2/{s}/masks/{n}.png"),
    ],
)
def test_masks_are_paired_with_photos_in_every_layout(tmp_path, layout):
    for split in ("train", "val", "test"):
        write_leaf_photo(tmp_path / layout[0].format(s=split, n="叶 1"))
        save_image(LEAF, tmp_path / layout[1].format(s=split, n="叶 1"))
    data = MaskDataModule(tmp_path)
    for split in ("train", "val", "test"):
        (sample,) = data.samples(split)
        assert sample.mask == tmp_path / layout[1].format(s=split, n="叶 1")


def test_mask_errors_name_files(tmp_path):
    for name in "abcd":
        write_leaf_photo(tmp_path / f"{name}.jpg")
    for name, mask in {"a": LEAF, "b": LEAF[:20], "orphan": LEAF}.items():
        save_image(mask, tmp_path / f"Masks/{name}.png")
    write_file(tmp_path / "Masks/c.png", (tmp_path / "Masks/a.png").read_bytes()[:-40])
    with pytest.raises(
        DataError, match=r"(?s)b\.png: is 64 x 20.*c\.png.*orphan\.png: has no photo"
    ):
        MaskDataModule(tmp_path)
    with pytest.warns(DataWarning, match=r"1 photos without a mask.*d\.jpg"):
        assert list_stems(MaskDataModule(tmp_path, skip_bad=True)) == ["a"]


def test_two_mask_directories_require_masks_argument(tmp_path):
    write_leaf_photo(tmp_path / "a.jpg")
    save_image(LEAF, tmp_path / "leaf_masks/a.png")
    save_image(LESION, tmp_path / "lesion_masks/a.png")
    with pytest.raises(DataError, match="masks="):
        MaskDataModule(tmp_path)
    _, targets = next(iter(MaskDataModule(tmp_path, masks="leaf_masks").test_dataloader()))
    assert np.array_equal(targets[0]["mask"], LEAF)


GREYS = np.array([0, 100, 255], np.uint8)[LABEL_MAP]


@pytest.mark.parametrize(
    ("mask", "suffix", "options"),
    [
        (GREYS, ".jpg", {"lesion": 255}),
        (np.array([0, 255, 128], np.uint8)[LABEL_MAP], ".jpg", {"lesion": 128}),
        (COLOURS[LABEL_MAP], ".png", {"lesion": [255, 0, 0]}),
        (
            np.uint8([(0, 0, 0), (255,) * 3, (255, 0, 0)])[LABEL_MAP],
            ".png",
            {"lesion": [255, 0, 0]},
        ),
        (np.dstack([GREYS] * 3), ".png", {"lesion": [7, 255]}),
        (LABEL_MAP + LESION * (np.arange(64) > 28).astype(np.uint8), ".png", {}),
    ],
)
def test_masks_of_separates_background_leaf_and_lesions(tmp_path, mask, suffix, options):
    write_leaf_photo(tmp_path / "a.jpg")
    save_image(mask, tmp_path / f"masks/a{suffix}")
    data = MaskDataModule(tmp_path, **options)
    leaf, lesions = data.masks_of(data.samples()[0])
    assert compute_mask_iou(leaf, LEAF) > 0.97 and compute_mask_iou(lesions, LESION) > 0.8


@pytest.mark.parametrize(
    ("mask", "invalid_options", "valid_options", "leaf"),
    [
        (~LEAF * np.uint8(255), {}, {"background": 255}, LEAF),
        (LESION * np.uint8(255), {"lesion": 255}, {"lesion": 255, "background": None}, LEAF | True),
    ],
)
def test_implausible_mask_values_are_rejected(tmp_path, mask, invalid_options, valid_options, leaf):
    write_leaf_photo(tmp_path / "a.jpg")
    save_image(mask, tmp_path / "masks/a.png")
    with pytest.raises(DataError, match=r"a\.png.*background="):
        MaskDataModule(tmp_path, **invalid_options)
    data = MaskDataModule(tmp_path, **valid_options)
    assert np.array_equal(data.masks_of(data.samples()[0])[0], leaf)


def test_antialiased_edge_is_not_read_as_lesion(tmp_path):
    write_leaf_photo(tmp_path / "a.jpg")
    large_mask = Image.fromarray(make_ellipse_mask((512, 384), (64, 32, 480, 320)) * np.uint8(255))
    save_image(large_mask.resize(SIZE, Image.Resampling.BILINEAR), tmp_path / "masks/a.png")
    data = MaskDataModule(tmp_path, lesion=128)
    leaf, lesions = data.masks_of(data.samples()[0])
    assert compute_mask_iou(leaf, LEAF) > 0.95 and not lesions.any()


@pytest.mark.parametrize("value", [1, 255])
@pytest.mark.parametrize("background", [PAPER, GREEN])
def test_lesion_masks_are_not_read_as_leaf_masks(tmp_path, value, background):
    save_image(
        make_synthetic_image(SIZE, background, (LEAF, GREEN), (LESION, BROWN)), tmp_path / "a.jpg"
    )
    save_image(LESION * np.uint8(value), tmp_path / "masks/a.png")
    with pytest.raises(DataError, match=r"a\.png.*mark lesions.*background=None"):
        MaskDataModule(tmp_path)
    data = MaskDataModule(tmp_path, background=None, lesion=value)
    assert np.array_equal(data.masks_of(data.samples()[0])[1], LESION)
    data = MaskDataModule(tmp_path, lesion=[])  # a dead leaf on grass looks the same
    leaf, lesions = data.masks_of(data.samples()[0])
    assert np.array_equal(leaf, LESION) and not lesions.any()


def test_real_lesion_masks_are_distinguished_from_real_leaf_masks(real_data):
    with pytest.raises(DataError, match="mark lesions"):
        MaskDataModule(real_data / "soy-rust")
    assert len(MaskDataModule(real_data / "soy-rust", background=None, lesion=255).samples()) == 63


def test_voc_segmentation_layout_uses_segmentation_split_lists(tmp_path):
    for stem in "abc":
        write_leaf_photo(tmp_path / f"JPEGImages/{stem}.jpg")
        save_image(make_palette_mask(), tmp_path / f"SegmentationClass/{stem}.png")
        save_image(LESION, tmp_path / f"SegmentationObject/{stem}.png")
    for split, stem in {"train": "b", "val": "c", "test": "a"}.items():
        write_file(tmp_path / f"ImageSets/Segmentation/{split}.txt", stem)
    write_file(tmp_path / "ImageSets/Main/train.txt", "a\nb\nc")
    data = MaskDataModule(tmp_path)
    assert [list_stems(data, split) for split in ("train", "val", "test")] == [["b"], ["c"], ["a"]]
    assert {sample.mask.parent.name for sample in data.samples()} == {"SegmentationClass"}
