import math

import numpy as np
import pytest
import torch
from helpers import (
    BROWN,
    GREEN,
    PAPER,
    TINY,
    StubDetector,
    compute_mask_iou,
    make_ellipse_mask,
    make_synthetic_image,
    make_test_trainer,
    make_voc_object,
    write_voc_pair,
)
from PIL import Image

from leafspot import (
    ChanVeseSegmenter,
    CheckpointError,
    DataError,
    ImprovedFasterRCNN,
    LeafspotError,
    MaskDataModule,
    SeverityEstimator,
    VOCDataModule,
    evaluate,
    load_model,
    to_table,
)

SIZE = (400, 300)
LEAF = make_ellipse_mask(SIZE, (40, 40, 360, 260))
BOX_A, BOX_B = (100, 110, 150, 150), (220, 150, 250, 200)


def make_leaf_image(*lesions, colour=BROWN):
    return make_synthetic_image(
        SIZE, PAPER, (LEAF, GREEN), *((lesion, colour) for lesion in lesions)
    )


def compute_percent(*lesions):
    return 100 * (np.any(lesions, 0) & LEAF).sum() / LEAF.sum()


def test_severity_reports_percent_counts_and_sizes_by_class():
    a, b = make_ellipse_mask(SIZE, BOX_A), make_ellipse_mask(SIZE, BOX_B)
    detector = StubDetector(
        BOX_A, BOX_B, names=["rust", "blight"], class_names=["blight", "mould", "rust"]
    )
    (result,) = SeverityEstimator(detector, pixels_per_mm=10).predict(make_leaf_image(a, b))
    assert result.percent == pytest.approx(compute_percent(a, b), rel=0.04)
    expected = {"blight": compute_percent(b), "mould": 0, "rust": compute_percent(a)}
    assert result.percent_by_class == pytest.approx(expected, rel=0.04)
    assert result.counts() == {"blight": 1, "mould": 0, "rust": 1}
    assert result.lesion_sizes["rust"] == pytest.approx([math.pi * 2.5 * 2], rel=0.04)
    assert result.leaf_area == pytest.approx(math.pi * 16 * 11, rel=0.01)
    assert compute_mask_iou(result.leaf_mask, LEAF) > 0.99
    assert compute_mask_iou(result.lesion_labels == 2, a) > 0.94
    assert result.plot().size == SIZE


def test_lesion_mask_follows_diagonal_streak():
    y, x = np.indices(LEAF.shape)
    streak = (abs(x - y - 40) < 9) & (y > 100) & (y < 180)
    model = SeverityEstimator(StubDetector((132, 100, 228, 180)))
    (result,) = model.predict(make_leaf_image(streak))
    assert compute_mask_iou(result.lesion_mask, streak) > 0.85


@pytest.mark.parametrize("radius", [2, 3, 5, 8])
@pytest.mark.parametrize("colour", [BROWN, (215, 215, 205)], ids=["dark", "light"])
@pytest.mark.parametrize("padding", [0, 2])
def test_mask_of_small_lesion_is_not_inverted(radius, colour, padding):
    def make_box(half_size):
        return (200 - half_size, 150 - half_size, 200 + half_size, 150 + half_size)

    spot = make_ellipse_mask(SIZE, make_box(radius))
    model = SeverityEstimator(StubDetector(make_box(radius + padding)))
    (result,) = model.predict(make_leaf_image(spot, colour=colour))
    assert compute_mask_iou(result.lesion_mask, spot) > 0.7


def test_overlaps_count_once_and_background_boxes_are_ignored():
    a, background_box = make_ellipse_mask(SIZE, BOX_A), (5, 5, 30, 30)
    names = ["rust", "blight", "rust"]
    detector = StubDetector(
        BOX_A, BOX_A, background_box, names=names, class_names=["blight", "rust"]
    )
    image = make_leaf_image(a, make_ellipse_mask(SIZE, background_box))
    (result,) = SeverityEstimator(detector).predict(image)
    assert result.percent == pytest.approx(compute_percent(a), rel=0.04)
    assert result.counts() == {"blight": 0, "rust": 1}


def test_percent_is_zero_for_healthy_leaf_and_nan_without_leaf():
    labelled_healthy = StubDetector(BOX_A, names=["Healthy"], class_names=["Healthy", "rust"])
    for detector in (StubDetector(), labelled_healthy):
        images = [make_leaf_image(), make_synthetic_image(SIZE, PAPER)]
        healthy, empty = SeverityEstimator(detector).predict(images)
        assert healthy.percent == 0 and healthy.counts() == {"rust": 0}
        assert math.isnan(empty.percent) and not empty.leaf_found and "no leaf" in repr(empty)
    assert to_table([healthy, empty])["percent"].isna().tolist() == [False, True]


def test_locator_gives_percent_for_each_leaf():
    boxes, spot = [(20, 40, 180, 260), (230, 60, 380, 240)], (280, 120, 320, 160)
    leaves, lesion = [make_ellipse_mask(SIZE, box) for box in boxes], make_ellipse_mask(SIZE, spot)
    image = make_synthetic_image(
        SIZE, PAPER, (leaves[0], GREEN), (leaves[1], GREEN), (lesion, BROWN)
    )
    (located,) = SeverityEstimator(StubDetector(spot), locator=StubDetector(*boxes)).predict(image)
    expected = [0, 100 * lesion.sum() / leaves[1].sum()]
    assert to_table([located])["percent"].tolist() == pytest.approx(expected, rel=0.04)
    (combined,) = SeverityEstimator(StubDetector(spot)).predict(image)
    total_percent = 100 * lesion.sum() / np.sum(leaves)
    assert [located.percent, combined.percent] == pytest.approx([total_percent] * 2, rel=0.04)


def test_areas_refer_to_full_size_photo():
    large = Image.fromarray(make_leaf_image()).resize((3200, 2400))
    (result,) = SeverityEstimator(StubDetector()).predict(large, pixels_per_mm=8)
    assert result.leaf_area == pytest.approx(LEAF.sum(), rel=0.01)
    assert result.leaf_mask.shape == (2400, 3200)


def test_trainer_and_evaluate_compute_agreement_with_masks(tmp_path):
    a, b = make_ellipse_mask(SIZE, BOX_A), make_ellipse_mask(SIZE, BOX_B)
    (tmp_path / "Masks").mkdir()
    for name, lesion in {"a": a, "ab": a | b}.items():
        Image.fromarray(make_leaf_image(lesion)).save(tmp_path / f"{name}.png")
        Image.fromarray(LEAF.astype(np.uint8) + lesion).save(tmp_path / f"Masks/{name}.png")
    model, data = SeverityEstimator(StubDetector(BOX_A)), MaskDataModule(tmp_path)
    report, (logged,) = evaluate(model, data), make_test_trainer().test(model, data, verbose=False)
    assert report.raw_metrics["mean_error"] == pytest.approx(compute_percent(b) / 2, abs=0.1)
    assert logged["test_mean_error"] == pytest.approx(report.raw_metrics["mean_error"], abs=1e-3)
    assert set(report.figures()) == {"agreement", "bland_altman"}
    assert report.raw_metrics["leaf_iou"] > 0.98
    constant_metrics = evaluate(lambda _: 0.0, data).raw_metrics  # a model of bare percentages
    expected_bias = -compute_percent(a) - compute_percent(b) / 2
    assert constant_metrics["bias"] == pytest.approx(expected_bias, abs=0.01)
    assert constant_metrics["concordance"] == 0 and np.isnan(constant_metrics["leaf_iou"])
    with pytest.raises(DataError, match="lesion="):
        evaluate(model, MaskDataModule(tmp_path, lesion=7))


def test_checkpoint_restores_all_stages():
    detector = ImprovedFasterRCNN(["rust"], **TINY, score_threshold=0.05)
    model = SeverityEstimator(detector, segmenter=ChanVeseSegmenter("grey", mu=2))
    model.pixels_per_mm = 3
    model.save("all.ckpt")
    loaded = SeverityEstimator.load_from_checkpoint("all.ckpt")
    expected, actual = (m.predict(make_leaf_image())[0] for m in (model, loaded))
    assert expected.lesion_sizes == actual.lesion_sizes
    assert expected.percent > 0 and actual.unit == "mm2"
    assert loaded.segmenter.mu == 2 and torch.equal(expected.lesion_mask, actual.lesion_mask)
    SeverityEstimator(StubDetector()).save("custom.ckpt")
    with pytest.raises(CheckpointError, match="detector="):
        SeverityEstimator.load_from_checkpoint("custom.ckpt")
    loaded = SeverityEstimator.load_from_checkpoint("custom.ckpt", detector=StubDetector())
    assert loaded.class_names == ["rust"]


@pytest.mark.parametrize("region", [np.s_[:, :], np.s_[:, 200:], np.s_[:150, 200:]])
def test_marginal_band_does_not_fill_its_box(region):
    band = np.zeros_like(LEAF)
    band[region] = (LEAF & ~make_ellipse_mask(SIZE, (55, 55, 345, 245)))[region]
    rows, columns = band.nonzero()
    box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    (result,) = SeverityEstimator(StubDetector(box)).predict(make_leaf_image(band))
    assert result.percent == pytest.approx(compute_percent(band), rel=0.15)


@pytest.mark.parametrize("colour", [(30, 30, 30), (40, 60, 170), (200, 160, 90)])
def test_leaf_mask_excludes_ruler_and_includes_small_leaf(colour):
    size = (560, 360)
    leaves = make_ellipse_mask(size, (40, 40, 360, 260))
    leaves |= make_ellipse_mask(size, (410, 90, 510, 150))
    ruler = np.zeros_like(leaves)
    ruler[290:330, 80:480] = True
    image = make_synthetic_image(size, PAPER, (leaves, GREEN), (ruler, colour))
    (result,) = SeverityEstimator(StubDetector()).predict(image)
    assert compute_mask_iou(result.leaf_mask, leaves) > 0.97


def test_healthy_classes_are_ignored_by_name():
    healthy = ["Healthy leaf", "Tomato___healthy", "健康叶片", "leaf"]
    diseased = ["unhealthy", "not healthy", "leaf rust", "不健康"]
    detector = StubDetector(class_names=healthy + diseased)
    assert SeverityEstimator(detector).class_names == diseased
    with pytest.raises(ValueError, match="helthy"):
        SeverityEstimator(detector, ignore="helthy")


def test_ignored_classes_are_saved(tmp_path):
    detector = ImprovedFasterRCNN(["a", "bb", "c"], **TINY)
    SeverityEstimator(detector, ignore={"a"}).save(path := tmp_path / "model.ckpt")
    assert SeverityEstimator.load_from_checkpoint(path).class_names == ["bb", "c"]
    assert SeverityEstimator.load_from_checkpoint(path, ignore="bb").class_names == ["a", "c"]


def test_class_with_leaf_sized_boxes_is_ignored(tmp_path):
    objects = make_voc_object("dry", (2, 4, 62, 44)) + make_voc_object("rust", (10, 8, 30, 20))
    for index in range(4):
        write_voc_pair(tmp_path, index, objects)
    detector = ImprovedFasterRCNN(["rust", "dry"], **TINY)
    make_test_trainer(max_steps=1).fit(detector, VOCDataModule(tmp_path, split=(1, 0, 0)))
    detector.with_classes(["dry", "rust", "blight"]).save("detector.ckpt")
    assert SeverityEstimator(load_model("detector.ckpt")).class_names == ["rust", "blight"]
    assert SeverityEstimator(detector, ignore=[]).class_names == ["rust", "dry"]


def test_detector_rejects_mask_data(tmp_path):
    Image.fromarray(make_leaf_image()).save(tmp_path / "a.png")
    Image.fromarray(LEAF.astype(np.uint8)).save(tmp_path / "a_mask.png")
    with pytest.raises(LeafspotError, match="boxes and labels"):
        data = MaskDataModule(tmp_path, split=(1, 0, 0))
        make_test_trainer(max_steps=1).fit(ImprovedFasterRCNN(["leaf"], **TINY), data)
