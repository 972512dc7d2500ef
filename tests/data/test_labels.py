"""The contents of label files as users bring them."""

import base64

import numpy as np
import pytest
import torch
from helpers import (
    BOX,
    get_labels_by_stem,
    make_voc_object,
    make_voc_xml,
    write_file,
    write_image,
    write_voc_pair,
)
from PIL import Image, ImageOps
from pycocotools import mask

from leafspot import (
    COCODataModule,
    DataError,
    DataWarning,
    Detections,
    LabelMeDataModule,
    VOCDataModule,
    YOLODataModule,
    write_labels,
)

RUST = [("rust", list(BOX))]


def read_voc(directory, content, **options):
    write_image(directory / "a.jpg")
    write_file(directory / "a.xml", content)
    return VOCDataModule(directory, **options)


@pytest.mark.parametrize(
    "content",
    [
        make_voc_xml(size=None),
        make_voc_xml(size=(0, 0)),
        make_voc_xml(make_voc_object(box=("10.0", " 8 ", "3e1", "20.00"))),
        make_voc_xml(
            "<object><bndbox><xmin>10</xmin><xmax>30</xmax><ymin>8</ymin><ymax>20</ymax></bndbox>"
            "<difficult>nan</difficult><name>rust</name></object>"
        ),
        make_voc_xml(
            make_voc_object(extra=make_voc_object("tip", (1, 1, 5, 5)).replace("object", "part"))
        ),
    ],
)
def test_voc_variants_match_the_reference(tmp_path, content):
    data = read_voc(tmp_path, content)
    assert get_labels_by_stem(data) == {"a": RUST}
    assert not data.samples()[0].difficult.any()


def test_coordinates_are_not_shifted_unless_one_based(tmp_path):
    full_size_xml = make_voc_xml(make_voc_object(box=(0, 0, 64, 48)))
    assert read_voc(tmp_path, full_size_xml).samples()[0].boxes.tolist() == [[0, 0, 64, 48]]
    assert get_labels_by_stem(read_voc(tmp_path, make_voc_xml(), one_based=True))["a"][0][1] == [
        9,
        7,
        30,
        20,
    ]


def test_repairs_are_made_and_counted(tmp_path):
    boxes = [(30, 20, 10, 8), BOX, (50, -1, 66, 9), (5, 5, 5, 9)]
    data = read_voc(tmp_path, make_voc_xml("".join(make_voc_object(box=box) for box in boxes)))
    assert data.samples()[0].boxes.tolist() == [list(BOX), [50, 0, 64, 9]]
    repairs = {
        description.split(", ")[1]: len(files)
        for description, files in data.audit().repairs.items()
    }
    assert repairs == {"ordered": 1, "merged": 1, "clipped": 1, "dropped": 1}


@pytest.mark.parametrize(
    "box", [(100, 100, 130, 130), (1, 1, "nan", 9), (1, 1, "", 9), (1, 1, "9,5", 9)]
)
def test_invalid_box_error_names_the_file(tmp_path, box):
    with pytest.raises(DataError, match=r"a\.xml"):
        read_voc(tmp_path, make_voc_xml(make_voc_object(box=box)))


def test_spellings_are_one_class_and_can_be_ordered_merged_or_dropped(tmp_path):
    for index, name in enumerate(["Rust", "rust ", "RUST", "rust", "blight", "leaf"]):
        write_voc_pair(tmp_path, index, make_voc_object(name))
    assert VOCDataModule(tmp_path).class_names == ["blight", "leaf", "rust"]
    data = VOCDataModule(
        tmp_path, rename={"Leaf": None, "blight": "spot"}, class_names=["spot", "Rust"]
    )
    assert [s.labels.tolist() for s in data.samples()] == [[1], [1], [1], [1], [0], []]
    with pytest.raises(DataError, match=r"5\.xml: 'leaf' is not in class_names"):
        VOCDataModule(tmp_path, class_names=["rust", "blight"])


@pytest.mark.parametrize(
    ("declared", "codec"), [(None, "utf-8-sig"), ("GBK", "gbk"), ("UTF-16", "utf-16")]
)
def test_declared_encodings_are_decoded(tmp_path, declared, codec):
    header = f'<?xml version="1.0" encoding="{declared}"?>\n' if declared else ""
    content = (header + make_voc_xml(make_voc_object("锈病"))).replace("\n", "\r\n").encode(codec)
    assert read_voc(tmp_path, content).class_names == ["锈病"]


def test_class_names_are_unicode_normalised(tmp_path):
    data = read_voc(tmp_path, make_voc_xml(make_voc_object("feuille\xa0rouille\u0301e")))
    assert data.class_names == ["feuille rouill\xe9e"]


def test_undeclared_encoding_raises(tmp_path):
    content = make_voc_xml(make_voc_object("锈病")).encode("gbk")
    with pytest.raises(DataError, match=r"a\.xml.*encoding="):
        read_voc(tmp_path, content)
    assert read_voc(tmp_path, content, encoding="gbk").class_names == ["锈病"]


def test_entities_are_not_expanded(tmp_path):
    secret = write_file(tmp_path / "secret", "hidden")
    doctype = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "{secret.as_uri()}">]>'
    with pytest.raises(DataError, match="entities") as error_info:
        read_voc(tmp_path, doctype + make_voc_xml(make_voc_object("&x;")))
    assert "hidden" not in str(error_info.value)


@pytest.mark.parametrize(
    "objects", [make_voc_object() * 10_001, " " * (17 << 20)], ids=["boxes", "bytes"]
)
def test_voc_rejects_files_over_the_limits(tmp_path, objects):
    with pytest.raises(DataError, match=r"a\.xml.*over the limit"):
        read_voc(tmp_path, make_voc_xml(objects))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("frame", ["upright", "raw"])
def test_boxes_follow_the_exif_orientation(tmp_path, orientation, frame):
    stored, exif = Image.new("RGB", (64, 48)), Image.Exif()
    stored.paste("white", BOX)
    exif[274] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    labelled_image = upright if frame == "upright" else stored
    write_file(
        tmp_path / "a.xml",
        make_voc_xml(make_voc_object(box=labelled_image.getbbox()), labelled_image.size),
    )
    is_size_ambiguous = orientation < 5
    data = VOCDataModule(
        tmp_path, label_frame="raw" if is_size_ambiguous and frame == "raw" else "auto"
    )
    assert data.samples()[0].boxes.tolist() == [list(upright.getbbox())]
    if frame == "upright":
        assert (
            any("EXIF" in description for description in data.audit().repairs) == is_size_ambiguous
        )


def test_a_swapped_size_without_exif(tmp_path):
    unambiguous_xml = make_voc_xml(make_voc_object(box=(40, 1, 60, 9)), size=(48, 64))
    assert read_voc(tmp_path, unambiguous_xml).samples()[0].boxes.tolist() == [[40, 1, 60, 9]]
    with pytest.raises(DataError, match="label_frame"):
        read_voc(tmp_path, make_voc_xml(size=(48, 64)))
    assert get_labels_by_stem(VOCDataModule(tmp_path, label_frame="upright")) == {"a": RUST}


def test_labelme_shapes_and_an_embedded_photo(tmp_path):
    content = write_image(tmp_path / "a.jpg").read_bytes()
    (tmp_path / "a.jpg").unlink()
    shapes = [
        ("rectangle", [[30, 8], [10, 20]]),
        ("polygon", [[1, 5], [9, 2], [4, 7]]),
        ("circle", [[40, 30], [43, 34]]),
        ("line", [[1, 1], [9, 9]]),
        ("point", [[1, 1]]),
    ]
    document = {
        "shapes": [
            {"label": "rust", "shape_type": shape_type, "points": points}
            for shape_type, points in shapes
        ],
        "imagePath": r"..\old\b.jpg",
        "imageData": base64.b64encode(content).decode(),
    }
    write_file(tmp_path / "a.json", document)
    with pytest.warns(DataWarning, match="2 lines or points"):
        (sample,) = LabelMeDataModule(tmp_path).samples()
    assert sample.boxes.tolist() == [list(BOX), [1, 2, 9, 7], [35, 25, 45, 35]]
    assert sample.path.read_bytes() == content
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def make_coco_document(annotations, name="a.jpg"):
    return {
        "images": [{"id": 7, "file_name": name, "width": 64, "height": 48}],
        "categories": [
            {"id": 0, "name": "rust"},
            {"id": 2, "name": "unused"},
            {"id": 9, "name": "rust"},
        ],
        "annotations": [{"image_id": 7, "category_id": 9} | a for a in annotations],
    }


def test_coco_reads_boxes_polygons_and_masks_without_unused_classes(tmp_path):
    pixels = np.zeros((48, 64), np.uint8, order="F")
    pixels[30:40, 2:6] = 1
    packed = mask.encode(pixels) | {"counts": mask.encode(pixels)["counts"].decode()}
    write_image(tmp_path / "images/a.jpg")
    annotations = [
        {"bbox": [10, 8, 20, 12]},
        {"segmentation": [[1, 5, 9, 2, 4, 7]]},
        {"segmentation": packed, "iscrowd": 1},
    ]
    write_file(tmp_path / "annotations/all.json", make_coco_document(annotations, r"D:\old\a.jpg"))
    data = COCODataModule(tmp_path)
    assert data.class_names == ["rust"]
    assert data.samples()[0].boxes.tolist() == [list(BOX), [1, 2, 9, 7], [2, 30, 6, 40]]
    assert data.samples()[0].difficult.tolist() == [False, False, True]


def test_coco_2017_layout_with_one_name_in_two_splits(tmp_path):
    for split, x in (("train", 1), ("val", 2)):
        write_image(tmp_path / f"{split}2017/a.jpg")
        write_file(
            tmp_path / f"annotations/instances_{split}2017.json",
            make_coco_document([{"bbox": [x, 1, 5, 5]}]),
        )
    (sample,) = COCODataModule(tmp_path).samples("val")
    assert (sample.path.parent.name, sample.boxes[0, 0]) == ("val2017", 2)


@pytest.mark.parametrize("annotation", [{"image_id": 8}, {"category_id": 5}])
def test_coco_rejects_unlisted_ids(tmp_path, annotation):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "labels.json", make_coco_document([{"bbox": [1, 1, 5, 5]} | annotation]))
    with pytest.raises(DataError, match=r"labels\.json.*unlisted"):
        COCODataModule(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "names: [rust, no]"),
        ("data.yaml", "train: D:/old/images/train\nval: ../images/val\nnames:\n  1: no\n  0: rust"),
        ("labels/classes.txt", "\ufeffrust\r\nno\r\n"),
    ],
)
def test_yolo_class_name_sources(tmp_path, name, content):
    write_file(tmp_path / name, content)
    write_file(tmp_path / "README.txt", "Exported on 1 2 3 4 5")
    for stem in ("train/a", "train/empty", "val/bare"):
        write_image(tmp_path / f"images/{stem}.jpg")
    write_file(tmp_path / "labels/train/a.txt", "0 0.5 0.5 0.25 0.5\r\n\r\n1 0 0 0.5 0.25 0.25 0.5")
    write_file(tmp_path / "labels/train/empty.txt", "")
    data = YOLODataModule(tmp_path)
    expected = {"a": [("rust", [24, 12, 40, 36]), ("no", [0, 0, 32, 24])], "empty": [], "bare": []}
    assert get_labels_by_stem(data) == expected
    assert data.audit().photos == {"train": 2, "val": 1, "test": 0}


def test_yolo_splits_named_only_in_the_yaml(tmp_path):
    write_file(tmp_path / "data.yaml", "train: june/images\nval: held.txt\nnames: [rust]")
    write_file(tmp_path / "held.txt", "./july/images/a.jpg")
    for month in ("june", "july"):
        write_image(tmp_path / month / "images/a.jpg")
        write_file(tmp_path / month / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    assert [s.path.parts[-3] for s in YOLODataModule(tmp_path).samples("val")] == ["july"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [("3 .5 .5 .2 .2", "no name"), ("0 32 24 8 8", "fractions"), ("0 .5 .5", "neither")],
)
def test_read_yolo_rejects_invalid_rows(tmp_path, row, cause):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", row)
    with pytest.raises(DataError, match=rf"a\.txt.*{cause}"):
        YOLODataModule(tmp_path, class_names=["rust"])


def test_write_labels_reuses_existing_yolo_class_ids(tmp_path):
    write_file(tmp_path / "labels/classes.txt", "rust\nblight")
    write_file(tmp_path / "labels/a.txt", "0 .5 .5 .2 .2")
    write_image(tmp_path / "images/a.jpg")
    prediction_fields = torch.tensor([BOX]).float(), torch.ones(1), torch.tensor([1])
    new_photo = write_image(tmp_path / "images/b.jpg")
    write_labels(
        [Detections(new_photo, (64, 48), ["blight", "rust"], *prediction_fields)], tmp_path, "yolo"
    )
    assert [sample.names for sample in YOLODataModule(tmp_path).samples()] == [["rust"], ["rust"]]
    with pytest.raises(DataError, match=r"lacks \['aphid'\]"):
        write_labels(
            [Detections(new_photo, (64, 48), ["aphid", "rust"], *prediction_fields)],
            tmp_path,
            "yolo",
        )


@pytest.mark.parametrize("name", [None, " ", "rust\0"])
def test_missing_or_invalid_class_name_raises(tmp_path, name):
    write_image(tmp_path / "a.jpg")
    categories = {"categories": [{"id": 9, "name": name}]}
    write_file(tmp_path / "labels.json", make_coco_document([{"bbox": [1, 1, 5, 5]}]) | categories)
    with pytest.raises(DataError, match=r"labels\.json: has .* name"):
        COCODataModule(tmp_path)
