import numpy as np
import pytest
import torch
from helpers import (
    BROWN,
    GREEN,
    PAPER,
    compute_mask_iou,
    make_ellipse_mask,
    make_synthetic_image,
    make_test_trainer,
)
from PIL import Image
from scipy.ndimage import gaussian_filter

from leafspot import ChanVeseSegmenter, LeafspotError, MaskDataModule, evaluate
from leafspot.images.conversion import to_tensor

SIZE, BOX = (240, 180), (40, 30, 200, 140)
LEAF = make_ellipse_mask(SIZE, BOX)
METHODS = pytest.mark.parametrize("method", ["field", "grey"])
BOXES = pytest.mark.parametrize("box", [BOX, None], ids=["box", "no box"])


@METHODS
@BOXES
@pytest.mark.parametrize("background", [PAPER, (10, 10, 10)], ids=["light", "dark"])
def test_mask_includes_interior_lesions(method, box, background):
    lesion = make_ellipse_mask(SIZE, (100, 70, 130, 100))
    image = make_synthetic_image(SIZE, background, (LEAF, GREEN), (lesion, background))
    mask = ChanVeseSegmenter(method).segment(image, box)
    assert mask.dtype == torch.bool and compute_mask_iou(mask, LEAF) > 0.98 and mask[lesion].all()


@BOXES
def test_mask_includes_edge_lesion(box):
    lesion = make_ellipse_mask(SIZE, (160, 55, 220, 115)) & LEAF
    image = make_synthetic_image(SIZE, PAPER, (LEAF, GREEN), (lesion, BROWN))
    mask = ChanVeseSegmenter().segment(image, box)
    assert mask[lesion].float().mean() > 0.97 and compute_mask_iou(mask, LEAF) > 0.98


@METHODS
@pytest.mark.parametrize("radius", [3, 5, 8])
@pytest.mark.parametrize("colours", [(PAPER, GREEN), ((10, 10, 10), PAPER)])
def test_mask_of_small_object_is_not_inverted(method, radius, colours):
    spot = make_ellipse_mask((64, 64), 32 + np.array([-1, -1, 1, 1]) * radius)
    image = make_synthetic_image((64, 64), colours[0], (spot, colours[1]))
    assert compute_mask_iou(ChanVeseSegmenter(method).segment(image), spot) > 0.8


def test_texture_separates_leaf_from_background_of_same_colour():
    rng = np.random.default_rng(0)
    blurred, sharp = (gaussian_filter(rng.normal(size=LEAF.shape), s) for s in (4, 0.7))
    leaf = LEAF & ~make_ellipse_mask(SIZE, (135, 10, 240, 85))  # unlike the box's ellipse
    lightness = np.where(leaf, sharp / sharp.std(), blurred / blurred.std())
    image = (np.array(GREEN) * (1 + 0.15 * lightness[..., None])).astype(np.uint8)
    assert compute_mask_iou(LEAF, leaf) < 0.9
    assert compute_mask_iou(ChanVeseSegmenter().segment(image, BOX), leaf) > 0.9


@METHODS
def test_segment_handles_degenerate_images(method):
    segment = ChanVeseSegmenter(method).segment
    assert not segment(make_synthetic_image(SIZE, PAPER, noise=0)).any()
    assert not segment(make_synthetic_image(SIZE, PAPER)).any()
    assert segment(make_synthetic_image(SIZE, GREEN, noise=0)).all()
    lesion = make_ellipse_mask(SIZE, (90, 60, 140, 110))
    assert segment(make_synthetic_image(SIZE, GREEN, (lesion, BROWN))).all()
    assert compute_mask_iou(segment(make_synthetic_image(SIZE, PAPER, noise=0), BOX), LEAF) > 0.75
    grey = Image.fromarray(make_synthetic_image(SIZE, PAPER, (LEAF, GREEN))).convert("L")
    assert compute_mask_iou(segment(grey), LEAF) > 0.98
    for size in [(1, 1), (2, 7), (300, 1)]:
        assert segment(Image.new("RGB", size, GREEN)).tolist() == [[True] * size[0]] * size[1]


@METHODS
def test_segment_handles_off_centre_and_truncated_leaves(method):
    for box in [(5, 5, 70, 50), (-60, 20, 300, 160)]:
        leaf = make_ellipse_mask(SIZE, box)
        mask = ChanVeseSegmenter(method).segment(make_synthetic_image(SIZE, PAPER, (leaf, GREEN)))
        assert compute_mask_iou(mask, leaf) > 0.95


@METHODS
def test_mask_is_independent_of_batch(method):
    noise_image = np.random.default_rng(0).integers(0, 255, (*SIZE[::-1], 3), np.uint8)
    photos = [
        make_synthetic_image(SIZE, PAPER, (LEAF, GREEN), noise=25),
        noise_image,
        make_synthetic_image((50, 90), GREEN),
    ]
    images, boxes = list(map(to_tensor, photos)), [None, None, (5, 5, 40, 80)]
    model = ChanVeseSegmenter(method)
    for batch_mask, image, box in zip(model(images, boxes), images, boxes, strict=True):
        assert (batch_mask != model([image], [box])[0]).float().mean() < 1e-3


def test_large_exif_rotated_photo_gets_full_size_mask(tmp_path):
    leaf, exif = make_ellipse_mask((1500, 2000), (900, 200, 1300, 800)), Image.Exif()
    exif[274] = 6
    stored = np.rot90(make_synthetic_image((1500, 2000), PAPER, (leaf, GREEN), noise=0))
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    model = ChanVeseSegmenter()
    assert compute_mask_iou(model.segment(tmp_path / "a.jpg", (900, 200, 1300, 800)), leaf) > 0.99
    (result,) = model.predict(tmp_path, precision="bf16-mixed")
    assert compute_mask_iou(result.mask, leaf) > 0.98
    assert result.box.tolist() == pytest.approx([900, 200, 1300, 800], abs=8)


@pytest.mark.parametrize("box", [(50, 50, 20, 80), (300, 0, 400, 50), (1, 2, 3), [np.nan] * 4])
def test_segment_rejects_invalid_box(box):
    with pytest.raises(LeafspotError, match="x1, y1, x2, y2"):
        ChanVeseSegmenter().segment(make_synthetic_image(SIZE, PAPER), box)


def test_trainer_and_evaluate_compute_mask_iou(tmp_path):
    half = LEAF & (np.arange(SIZE[0]) < 120)
    for name, mask in {"a": LEAF, "b": half}.items():
        image = make_synthetic_image(SIZE, PAPER, (LEAF, GREEN))
        Image.fromarray(image).save(tmp_path / f"{name}.png")
        Image.fromarray(mask).save(tmp_path / f"{name}_mask.png")
    model, data = ChanVeseSegmenter(), MaskDataModule(tmp_path)
    (logged,) = make_test_trainer().test(model, data, verbose=False)
    assert logged["test_iou"] == pytest.approx((1 + 0.5) / 2, abs=0.01)
    metrics = evaluate(model, data).raw_metrics
    assert [metrics["iou"], metrics["box_iou"]] == pytest.approx([0.75, 0.75], abs=0.01)
    assert evaluate(model, MaskDataModule(tmp_path, with_boxes=True)).raw_metrics["iou"] > 0.9
    assert [r.path.stem for r in make_test_trainer().predict(model, data)[0]] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "mask_directory", "with_boxes", "min_iou"),
    [("blackgram", "LeafMasks", True, 0.95), ("coffee", "Masks", False, 0.98)],
)
def test_mask_iou_on_real_datasets(real_data, tmp_path, name, mask_directory, with_boxes, min_iou):
    root = real_data / name
    for stem in (root / "ImageSets/Main/val.txt").read_text().split():  # index no other split
        (tmp_path / f"{stem}.jpg").symlink_to(root / f"JPEGImages/{stem}.jpg")
        (tmp_path / f"{stem}_mask.png").symlink_to(root / mask_directory / f"{stem}.png")
    data = MaskDataModule(tmp_path, with_boxes=with_boxes)
    assert evaluate(ChanVeseSegmenter(), data).raw_metrics["iou"] > min_iou
