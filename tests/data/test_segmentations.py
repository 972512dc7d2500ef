"""Polygons and run-length masks, from label files to samples and back."""

import base64
import io
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from helpers import SEED, make_ellipse_mask, write_file, write_image
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import leafspot
from leafspot import DataError, DataWarning, Polygon, RunLengthMask, write_labels

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools

SIZE = WIDTH, HEIGHT = 64, 48
DATA_MODULES = {
    "coco": leafspot.COCODataModule,
    "labelme": leafspot.LabelMeDataModule,
    "yolo": leafspot.YOLODataModule,
    "voc": leafspot.VOCDataModule,
}
MASK_FORMATS = ["coco", "labelme", "yolo"]
TRIANGLE = [10, 8, 40, 8, 10, 30]
ANNULUS = make_ellipse_mask(SIZE, (4, 4, 44, 40)) & ~make_ellipse_mask(SIZE, (14, 12, 30, 28))


def make_box_mask(x1, y1, x2, y2):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[y1:y2, x1:x2] = True
    return mask


def encode_rle(mask, compressed=True):
    if compressed:
        counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    else:
        counts = [len(list(run)) for _, run in itertools.groupby([False, *mask.T.flat])]
        counts[0] -= 1
    return {"size": list(mask.shape), "counts": counts}


def encode_png(mask):
    Image.fromarray(mask.astype(np.uint8)).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def read_coco(root, *entries, size=SIZE, orientation=None, **options):
    write_image(root / "a.jpg", size, orientation=orientation)
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "rust"}, {"id": 2, "name": "spot"}],
        "annotations": [{"image_id": 1, "category_id": 1} | entry for entry in entries],
    }
    write_file(root / "labels.json", document)
    return leafspot.COCODataModule(root, **options)


def read_labelme(root, *shapes):
    write_image(root / "a.jpg")
    write_file(root / "a.json", {"shapes": [{"label": "rust"} | shape for shape in shapes]})
    return leafspot.LabelMeDataModule(root)


def get_masks(data, size=None):
    return data.samples()[0].rasterise_masks(size).numpy()


def assert_matches_even_odd_rule(mask, rings):
    """Cast a ray from each pixel centre. Only centres within 0.4 px of an edge may differ."""
    height, width = mask.shape
    centres = np.arange(width) + 0.5 + 1j * (np.arange(height)[:, None] + 0.5)
    expected, is_near_edge = np.zeros_like(mask), np.zeros_like(mask)
    for ring in rings:
        vertices, is_inside = np.reshape(ring, (-1, 2)) @ [1, 1j], np.zeros_like(mask)
        for start, end in zip(vertices, np.roll(vertices, 1), strict=True):
            offsets = (centres - start) / (end - start)  # in units of the edge
            straddles = (start.imag > centres.imag) != (end.imag > centres.imag)
            is_inside ^= straddles & (offsets.imag * (end - start).imag > 0)
            is_near_edge |= abs(offsets - offsets.real.clip(0, 1)) * abs(end - start) < 0.4
        expected |= is_inside
    assert np.array_equal(mask[~is_near_edge], expected[~is_near_edge])


def make_random_segmentation(rng):
    """Return rings that cross and overlap, or a noisy mask with holes and islands."""
    if rng.random() < 0.5:
        shapes = [(rng.integers(3, 9), 2) for _ in range(rng.integers(1, 4))]
        return [
            rng.uniform(-2, np.add(SIZE, 2), shape).round(1).ravel().tolist() for shape in shapes
        ]
    corners = np.sort(rng.integers(-8, np.add(SIZE, 8), (2, 2)).clip(0, np.subtract(SIZE, 1)), 0)
    mask = make_box_mask(*corners[0], *corners[1] + 1) & (rng.random(SIZE[::-1]) < rng.random())
    mask[corners[0, 1], corners[0, 0]] = True
    return mask


@pytest.mark.parametrize("formats", list(itertools.permutations(MASK_FORMATS)), ids="-".join)
def test_format_conversions_preserve_random_masks(tmp_path, formats):
    rng = np.random.default_rng([SEED, *map(len, formats), ord(formats[0][0])])
    segmentations = [make_random_segmentation(rng) for _ in range(30)]
    entries = [
        {"segmentation": s if isinstance(s, list) else encode_rle(s, rng.random() < 0.5)}
        for s in segmentations
    ]
    # One class for each object, so that objects with equal boxes are not merged.
    document = {
        "images": [{"id": 1, "file_name": write_image(tmp_path / "in/a.jpg").name}],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(30)],
        "annotations": [e | {"image_id": 1, "category_id": i} for i, e in enumerate(entries)],
    }
    write_file(tmp_path / "in/labels.json", document)
    data = leafspot.COCODataModule(tmp_path / "in")
    expected = get_masks(data)
    for mask, segmentation in zip(expected, segmentations, strict=True):
        if isinstance(segmentation, list):
            assert_matches_even_odd_rule(mask, segmentation)
        else:
            assert np.array_equal(mask, segmentation)
    for format in formats:
        data.write(tmp_path / format, format)
        data = DATA_MODULES[format](tmp_path / format)
        assert np.array_equal(get_masks(data), expected)


@pytest.mark.parametrize("format", DATA_MODULES)
def test_writing_segmentations_preserves_boxes(tmp_path, format):
    entries = [{"segmentation": [TRIANGLE]}, {"bbox": [2, 3, 20, 10]}]
    masks = ANNULUS, make_box_mask(63, 40, 64, 48)
    data = read_coco(tmp_path / "in", *entries, *({"segmentation": encode_rle(m)} for m in masks))
    data.write(tmp_path / "out", format)
    (sample,) = DATA_MODULES[format](tmp_path / "out").samples()
    expected = [[10, 8, 40, 30], [2, 3, 22, 13], [4, 4, 44, 40], [63, 40, 64, 48]]
    torch.testing.assert_close(sample.boxes, torch.tensor(expected).float())
    if format == "voc":
        assert sample.segmentations is None
    elif format != "yolo":
        types = [Polygon, type(None), RunLengthMask, RunLengthMask]
        assert list(map(type, sample.segmentations)) == types


def test_pycocotools_reads_written_polygons_masks_and_crowds(tmp_path):
    crowd = {"segmentation": encode_rle(ANNULUS, compressed=False), "iscrowd": 1}
    read_coco(tmp_path / "in", {"segmentation": [TRIANGLE]}, crowd).write(tmp_path / "out", "coco")
    reference = COCO(next((tmp_path / "out").rglob("*.json")))
    polygon, crowd = reference.anns.values()
    assert (polygon["segmentation"], polygon["iscrowd"], crowd["iscrowd"]) == ([TRIANGLE], 0, 1)
    assert np.array_equal(reference.annToMask(crowd), ANNULUS)
    assert [polygon["area"], crowd["area"]] == [reference.annToMask(polygon).sum(), ANNULUS.sum()]


def test_yolo_rows_are_all_polygons_inside_the_photo(tmp_path):
    rings = [[-2, 5, 20, -1, 20, 20], [30, 30, 66, 30, 40, 49]]
    (with_polygon,) = read_coco(tmp_path / "in/0", {"segmentation": rings}).samples()
    (box_only,) = read_coco(tmp_path / "in/1", {"bbox": [16, 12, 16, 12]}).samples()
    write_labels([with_polygon, box_only], tmp_path / "out", "yolo")
    polygon_row, box_row = (np.loadtxt(tmp_path / f"out/{n}/a.txt") for n in "01")
    assert box_row.tolist() == [0, 0.25, 0.25, 0.5, 0.25, 0.5, 0.5, 0.25, 0.5]
    assert polygon_row.ndim == 1 and 0 <= polygon_row.min() <= polygon_row.max() <= 1
    assert len(polygon_row) < 40  # the vertices themselves, not a traced mask


@pytest.mark.parametrize("size", [(32, 24), (23, 17), (192, 100)])
def test_rasterise_masks_at_another_size(tmp_path, size):
    entries = {"segmentation": [TRIANGLE]}, {"segmentation": encode_rle(ANNULUS)}
    polygon, mask = get_masks(read_coco(tmp_path, *entries), size)
    assert_matches_even_odd_rule(polygon, [np.reshape(TRIANGLE, (3, 2)) * size / SIZE])
    rows, columns = (
        [int((index + 0.5) * length / count) for index in range(count)]
        for length, count in ((HEIGHT, size[1]), (WIDTH, size[0]))
    )
    assert np.array_equal(mask, ANNULUS[np.ix_(rows, columns)])


def test_rasterise_masks_by_class_after_renaming_and_dropping(tmp_path):
    entries = [
        {"segmentation": [[5, 5, 5, 9, 5, 20]]},
        {"segmentation": [TRIANGLE], "category_id": 2},
        {"segmentation": encode_rle(ANNULUS)},
        {"bbox": [50, 2, 10, 5]},
    ]
    data = read_coco(tmp_path, *entries, rename={"spot": None}, class_names=["blight", "rust"])
    blight, rust = data.samples()[0].rasterise_masks(by_class=True)
    assert not blight.any() and np.array_equal(rust, ANNULUS | make_box_mask(50, 2, 60, 7))
    assert all(sample.segmentations is None for sample in data.crops().samples())
    with pytest.raises(DataError, match=r"a\.jpg: its label has no box"):
        data.photo_labels().samples()[0].rasterise_masks()


def test_duplicate_boxes_merge_their_segmentations(tmp_path):
    diagonal = make_box_mask(0, 0, 5, 5) | make_box_mask(5, 5, 10, 10)
    antidiagonal = make_box_mask(0, 8, 2, 10) | make_box_mask(8, 0, 10, 2)
    box = {"bbox": [0, 0, 10, 10]}
    entries = [box | {"segmentation": encode_rle(mask)} for mask in (diagonal, antidiagonal)]
    data = read_coco(tmp_path, box, *entries, box)
    assert np.array_equal(get_masks(data), [diagonal | antidiagonal])


@pytest.mark.parametrize("name", ["boxes.json", "rectangles.json"])
def test_a_second_file_with_only_the_boxes_loses_no_polygon(tmp_path, name):
    read_coco(tmp_path, {"bbox": [10, 8, 30, 22]})
    (tmp_path / "labels.json").rename(tmp_path / name)
    (sample,) = read_coco(tmp_path, {"segmentation": [TRIANGLE]}).samples()
    assert sample.segmentations == [Polygon([TRIANGLE])]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_segmentations_follow_the_exif_orientation(tmp_path, orientation):
    ring = [2, 3, 30, 3, 30, 9, 10, 9, 10, 20, 2, 20]
    entries = {"segmentation": [ring]}, {"segmentation": encode_rle(ANNULUS)}
    data = read_coco(tmp_path, *entries, orientation=orientation, label_frame="raw")
    stored_masks = make_box_mask(2, 3, 30, 9) | make_box_mask(2, 3, 10, 20), ANNULUS
    for actual, stored in zip(get_masks(data), stored_masks, strict=True):
        image = Image.fromarray(stored)
        image.getexif()[274] = orientation
        assert np.array_equal(actual, ImageOps.exif_transpose(image))


def test_labelme_circles_mask_shapes_and_groups(tmp_path):
    patch = np.triu(np.ones((6, 8), bool))
    mask_shape = {"shape_type": "mask", "points": [[58, 2], [65, 7]], "mask": encode_png(patch)}
    rectangle = {"shape_type": "rectangle", "points": [[9, 9], [2, 4]]}
    circle, mask, group = get_masks(
        read_labelme(
            tmp_path,
            {"shape_type": "circle", "points": [[30, 24], [42, 40]]},
            mask_shape,
            *(shape | {"group_id": 0} for shape in (mask_shape, rectangle)),
        )
    )
    assert circle[make_ellipse_mask(SIZE, (10.4, 4.4, 49.6, 43.6))].all()
    assert not circle[~make_ellipse_mask(SIZE, (9.6, 3.6, 50.4, 44.4))].any()
    expected = np.pad(patch[:, :6], ((2, 40), (58, 0)))
    assert np.array_equal(mask, expected)
    assert np.array_equal(group, expected | make_box_mask(2, 4, 9, 9))


def test_labelme_background_cuts_holes_in_earlier_shapes(tmp_path):
    def make_square(start, end, label="rust"):
        return {"label": label, "points": [[start, start], [end, start], [end, end], [start, end]]}

    shapes = [make_square(2, 30), make_square(35, 40), make_square(8, 20, "_background_")]
    data = read_labelme(tmp_path, *shapes, make_square(10, 12))
    with_hole, _, inner_component = get_masks(data)
    assert np.array_equal(with_hole, make_box_mask(2, 2, 30, 30) & ~make_box_mask(8, 8, 20, 20))
    assert np.array_equal(inner_component, make_box_mask(10, 10, 12, 12))
    assert list(map(type, data.samples()[0].segmentations)) == [RunLengthMask, Polygon, Polygon]


@pytest.mark.parametrize(
    "segmentation", [TRIANGLE, [[], [1, 2], TRIANGLE], [[[10, 8], [40, 8], [10, 30]]]]
)
def test_coco_polygon_dialects(tmp_path, segmentation):
    (sample,) = read_coco(
        tmp_path, {"bbox": [10, 8, 30, 22], "segmentation": segmentation}
    ).samples()
    assert sample.segmentations == [Polygon([TRIANGLE])]


@pytest.mark.parametrize(
    "segmentation",
    [
        [[10, 8, 40, 30]],
        [[*TRIANGLE, 1]],
        encode_rle(ANNULUS.T),
        encode_rle(make_box_mask(0, 0, 0, 0)),
        {"size": [HEIGHT, WIDTH], "counts": [5, 5]},
        {"size": [HEIGHT, WIDTH], "counts": [-5, 3077]},
        {"size": [HEIGHT, WIDTH], "counts": encode_rle(ANNULUS)["counts"][:-1]},
        {"size": [HEIGHT, WIDTH], "counts": "é" * 40},
    ],
)
def test_an_unusable_segmentation_is_reported_and_its_box_kept(tmp_path, segmentation):
    with pytest.warns(DataWarning, match=r"Left out 1 .*boxes kept.*a\.jpg"):
        data = read_coco(tmp_path, {"bbox": [10, 8, 30, 22], "segmentation": segmentation})
    assert np.array_equal(get_masks(data), [make_box_mask(10, 8, 40, 30)])


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [10**6, 10**6], "counts": [0, 10**12]},
        [[0, 0, 1e12, 0, 0, 1e12]],
        [[0, 0, float("nan"), 0, 0, 9]],
        [[0, 0, 3000, 3000] * 500],
        [TRIANGLE] * 10_001,
    ],
    ids=["mask size", "coordinate", "nan", "perimeter", "ring count"],
)
def test_coco_segmentations_over_a_limit_are_rejected(tmp_path, segmentation):
    with pytest.raises(DataError, match=r"labels\.json.*a\.jpg.*over the limit"):
        read_coco(tmp_path, {"bbox": [1, 1, 9, 9], "segmentation": segmentation})


@pytest.mark.parametrize(
    ("content", "cause"),
    [(encode_png(np.ones((500, 500))), "larger than its photo"), ("AAAA", "cannot be read")],
    ids=["oversized", "corrupt"],
)
def test_invalid_labelme_masks_are_rejected(tmp_path, content, cause):
    with pytest.raises(DataError, match=rf"a\.json: .*{cause}"):
        read_labelme(tmp_path, {"shape_type": "mask", "points": [[1, 1], [9, 9]], "mask": content})


def test_samples_keep_no_dense_mask(tmp_path):
    rle = {"size": [1500, 2000], "counts": [1500, 1500 * 1998, 1500]}
    (sample,) = read_coco(tmp_path, {"segmentation": rle}, size=(2000, 1500)).samples()
    content = pickle.dumps(sample.segmentations)
    assert len(content) < 10 * len(json.dumps(rle)) + 1000
    assert pickle.loads(content) == sample.segmentations


def test_a_new_format_needs_only_public_names(tmp_path):
    class CSVDataModule(leafspot.DetectionDataModule):
        def read_labels(self, file_index):
            (path,) = file_index.list_by_suffix(".csv")
            polygon = Polygon([np.loadtxt(path, delimiter=",")])
            annotations = [leafspot.Annotation("rust", polygon.box, segmentation=polygon)]
            photo = file_index.find_labelled_photo(path)
            return [leafspot.LabelRecord(photo, path, annotations, is_relative=True)]

    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.csv", "0.25,0.25\n0.5,0.25\n0.5,0.75\n0.25,0.75")
    assert np.array_equal(get_masks(CSVDataModule(tmp_path)), [make_box_mask(16, 12, 32, 36)])
