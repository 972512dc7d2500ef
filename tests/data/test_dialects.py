"""Label files as CVAT, LabelMe, roLabelImg, detectron2 and Ultralytics write them."""

import json
import math

import numpy as np
import pytest
from helpers import (
    get_labels_by_stem,
    make_voc_object,
    make_voc_xml,
    write_file,
    write_image,
    write_voc_pair,
)
from pycocotools import mask

from leafspot import (
    COCODataModule,
    DataError,
    DataWarning,
    LabelMeDataModule,
    VOCDataModule,
    YOLODataModule,
)

SIZE = (200, 200)
CVAT = {"occluded": False}


def read_coco(root, *annotations, categories=({"id": 1, "name": "rust"},), **options):
    write_image(root / "a.jpg", SIZE)
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": categories,
        "annotations": [{"image_id": 1, "category_id": 1} | a for a in annotations],
    }
    write_file(root / "labels.json", document)
    return COCODataModule(root, **options)


def read_labelme(root, *shapes):
    write_image(root / "a.jpg", SIZE)
    keys = ("label", "points", "group_id")
    write_file(
        root / "a.json", {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes]}
    )
    return LabelMeDataModule(root)


def read_voc(root, objects):
    write_image(root / "a.jpg", SIZE)
    write_file(root / "a.xml", make_voc_xml(objects, SIZE))
    return VOCDataModule(root)


def read_yolo(root, rows, settings="names: [rust]"):
    write_image(root / "a.jpg", SIZE)
    write_file(root / "a.txt", rows)
    write_file(root / "data.yaml", settings)
    return YOLODataModule(root)


def get_boxes(data):
    return data.samples()[0].boxes.double().round(decimals=3).tolist()


def encode_box(x1, y1, x2, y2):
    pixels = np.zeros(SIZE, np.uint8, order="F")
    pixels[y1:y2, x1:x2] = 1
    return {"size": SIZE, "counts": mask.encode(pixels)["counts"].decode()}


@pytest.mark.parametrize(
    ("fields", "is_crowd"),
    [
        ({"attributes": CVAT}, False),
        ({"attributes": CVAT | {"rotation": 90}}, False),  # an ellipse: its mask is rotated
        ({"attributes": CVAT | {"is_crowd": True}}, True),
        ({}, True),
        ({"iscrowd": 0, "ignore": 1}, True),
    ],
)
def test_coco_distinguishes_cvat_masks_from_crowds(tmp_path, fields, is_crowd):
    brush = {"bbox": [10, 20, 40, 10], "segmentation": encode_box(10, 20, 50, 30), "iscrowd": 1}
    data = read_coco(tmp_path, brush | fields)
    assert get_boxes(data) == [[10, 20, 50, 30]]
    assert data.samples()[0].difficult.tolist() == [is_crowd]


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [
        (0, [50, 90, 150, 110]),
        (90, [90, 50, 110, 150]),
        (330, [51.699, 66.34, 148.301, 133.66]),
    ],
)
def test_rotated_boxes(tmp_path, degrees, expected):
    box = {"bbox": [50, 90, 100, 20], "segmentation": [], "attributes": {"rotation": degrees}}
    assert get_boxes(read_coco(tmp_path / "coco", box)) == [expected]
    rotation = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    cvat = make_voc_object(box=(50, 90, 150, 110), extra=f"<attributes>{rotation}</attributes>")
    assert get_boxes(read_voc(tmp_path / "cvat", cvat)) == [expected]
    fields = f"<cx>100</cx><cy>100</cy><w>100</w><h>20</h><angle>{math.radians(degrees)}</angle>"
    rolabelimg = f"<object><name>rust</name><robndbox>{fields}</robndbox></object>"
    assert get_boxes(read_voc(tmp_path / "rolabelimg", rolabelimg)) == [expected]


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [0, 0, 0, 0], "segmentation": [[10, 20, 50, 25, 30, 30]]},
        {"bbox": [], "segmentation": encode_box(10, 20, 50, 30)},
        {"bbox": [10, 20, 50, 30], "bbox_mode": 0},
        {"bbox": [10, 20, 40, 10], "bbox_mode": 1},
    ],
)
def test_coco_box_dialects(tmp_path, annotation):
    assert get_boxes(read_coco(tmp_path, annotation)) == [[10, 20, 50, 30]]


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ({}, "neither a bbox nor a segmentation"),
        ({"bbox": [0, 0, 0, 0], "segmentation": [[]]}, "neither a bbox nor a segmentation"),
        ({"bbox": [10, 20, 40, 10], "bbox_mode": 4}, "bbox_mode is 4"),
        ({"bbox": [0.1, 0.2, 0.4, 0.1]}, "takes pixels"),
    ],
)
def test_coco_errors_name_the_photo_and_the_cause(tmp_path, annotation, cause):
    with pytest.raises(DataError, match=rf"labels\.json.*a\.jpg.*{cause}"):
        read_coco(tmp_path, annotation)


def test_normalised_coordinates_are_rejected_in_pixel_formats(tmp_path):
    with pytest.raises(DataError, match=r"a\.xml.*takes pixels"):
        read_voc(tmp_path / "voc", make_voc_object(box=(0.1, 0.2, 0.5, 1)))
    with pytest.raises(DataError, match=r"a\.json.*takes pixels"):
        read_labelme(tmp_path / "labelme", ("rust", [(0.1, 0.2), (0.5, 0.3)]))


def test_one_name_under_two_supercategories_is_two_classes(tmp_path):
    rows = [("rust", "maize"), ("rust", "wheat"), ("spot", "none"), ("spot", "project")]
    categories = [{"id": i, "name": n, "supercategory": s} for i, (n, s) in enumerate(rows)]
    boxes = [{"bbox": [10, 20, 40, 10], "category_id": i} for i in (0, 1, 3)]
    data = read_coco(tmp_path, *boxes, categories=categories)
    assert data.samples()[0].names == ["maize rust", "wheat rust", "spot"]


def test_coco_area_is_read_and_written(tmp_path):
    boxes = [{"bbox": [0, 0, 100, 100], "area": 784}, {"bbox": [5, 5, 10, 10], "area": 0}]
    data = read_coco(tmp_path / "in", *boxes)
    assert data.samples()[0].areas.tolist() == pytest.approx([784, math.nan], nan_ok=True)
    data.write(tmp_path / "out", "coco")
    (path,) = (tmp_path / "out").rglob("*.json")
    assert [a["area"] for a in json.loads(path.read_text())["annotations"]] == [784, 100]


def test_labelme_shapes_of_one_label_and_group_are_one_lesion(tmp_path):
    left, right = [(20, 20), (60, 20), (60, 60)], [(70, 20), (120, 20), (120, 60)]
    shapes = [("rust", left, 0), ("spot", left, 0), ("rust", right, 0), ("rust", right, 1)]
    data = read_labelme(tmp_path, *shapes, ("rust", left, None), ("spot", right, None))
    assert get_labels_by_stem(data)["a"] == [
        ("rust", [20, 20, 120, 60]),
        ("spot", [20, 20, 60, 60]),
        ("rust", [70, 20, 120, 60]),
        ("rust", [20, 20, 60, 60]),
        ("spot", [70, 20, 120, 60]),
    ]


def test_reserved_labels_are_not_classes(tmp_path):
    corners = [(20, 20), (60, 60)]
    read_labelme(tmp_path / "b", ("rust", corners), ("spot", corners), ("_background_", corners))
    data = read_labelme(tmp_path, ("__ignore__", corners))
    ignored, lesions = data.samples()
    assert data.class_names == ignored.names == lesions.names == ["rust", "spot"]
    assert ignored.difficult.all() and not lesions.difficult.any()
    assert [sample.path for sample in data.photo_labels().samples()] == [lesions.path]


def test_labelme_excludes_photo_with_only_a_disease_flag(tmp_path):
    for stem, flag in {"b": "rust", "c": "healthy"}.items():
        write_image(tmp_path / f"{stem}.jpg")
        write_file(tmp_path / f"{stem}.json", {"shapes": [], "flags": {flag: True, "spot": False}})
    with pytest.warns(DataWarning, match=r"flags.*b\.jpg"):
        data = read_labelme(tmp_path, ("rust", [(20, 20), (60, 60)]))
    assert list(get_labels_by_stem(data)) == ["a", "c"]


POLYGON = "<polygon><x1>10</x1><y1>20</y1><x2>50</x2><y2>25</y2><x3>30</x3><y3>30</y3></polygon>"
POINTS = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(10, 20), (50, 25), (30, 30)])


@pytest.mark.parametrize(
    "objects",
    [
        f"<object><name>rust</name>{POLYGON}</object>",
        f"<object><name>rust</name><polygon><username>x</username>{POINTS}</polygon></object>",
        make_voc_object(box=(0, 0, 0, 0), extra=POLYGON),
        make_voc_object(box=(10, 20, 50, 30)) + make_voc_object(extra="<deleted>1</deleted>"),
        make_voc_object(box=(10, 20, 50, 30)).replace("object", "Object").replace("xmin", "Xmin"),
        make_voc_object(box=(10, 20, 50, 30)).replace("<object", '<object xmlns="urn:voc"'),
    ],
)
def test_voc_dialects(tmp_path, objects):
    assert get_labels_by_stem(read_voc(tmp_path, objects)) == {"a": [("rust", [10, 20, 50, 30])]}


def test_voc_reads_or_rejects_every_shape(tmp_path):
    second = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"
    data = read_voc(tmp_path, make_voc_object(extra=second))
    assert get_boxes(data) == [[1, 2, 3, 4], [10, 8, 30, 20]]
    with pytest.raises(DataError, match=r"a\.xml.*outside every <object>"):
        read_voc(tmp_path, make_voc_object() + make_voc_object().replace("object", "item"))
    with pytest.raises(DataError, match=r"a\.xml.*without <bndbox>"):
        read_voc(tmp_path, "<object><name>rust</name><point><x>1</x><y>1</y></point></object>")


@pytest.mark.parametrize(
    ("settings", "row"),
    [
        ("kpt_shape: [2, 2]", "0 .5 .5 .2 .2 .45 .45 .55 .55"),
        ("kpt_shape: [2, 3]", "0 .5 .5 .2 .2 .45 .45 2 .55 .55 1 .9"),
        ("", "0 .4 .4 .6 .4 .6 .6 .93"),
        ("", "0 .5 .5 .2 .2 .93"),
    ],
)
def test_yolo_ignores_keypoints_and_confidences(tmp_path, settings, row):
    data = read_yolo(tmp_path, row, f"names: [rust]\n{settings}")
    assert get_boxes(data) == [[80, 80, 120, 120]]


def test_yolo_subdirectory_class_list_overrides_parent(tmp_path):
    write_file(tmp_path / "classes.txt", "rust\nblight\n\n")
    write_file(tmp_path / "june/labels/classes.txt", "blight\nrust")
    for month in ("may", "june"):
        write_image(tmp_path / month / f"images/{month}.jpg")
        write_file(tmp_path / month / f"labels/{month}.txt", "0 .5 .5 .2 .2")
    assert [s.names for s in YOLODataModule(tmp_path).samples()] == [["blight"], ["rust"]]
    write_file(tmp_path / "data.yaml", "names: [rust, blight]")
    with pytest.raises(DataError, match=r"classes\.txt: names class 0 'blight'.*data\.yaml"):
        YOLODataModule(tmp_path, skip_bad=True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("classes.txt", "\nrust\nblight", "blank name for class 0"),
        ("obj.names", "rust\n\nblight", "blank name for class 1"),
        ("data.yaml", "nc: 3\nnames: [rust, blight]", "nc: 3 but 2 names"),
    ],
)
def test_ambiguous_class_lists_are_rejected(tmp_path, name, content, cause):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", "1 .5 .5 .2 .2")
    write_file(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}: has .*{cause}"):
        YOLODataModule(tmp_path)


@pytest.mark.parametrize("settings", ["", "names: [rust]"])
def test_dataset_without_boxes_raises(tmp_path, settings):
    with pytest.raises(DataError, match=r"a\.txt: annotates no lesion in a\.jpg"):
        read_yolo(tmp_path, "", settings)
    assert get_labels_by_stem(YOLODataModule(tmp_path, unlabelled="healthy")) == {"a": []}


def test_rename_rejects_an_unknown_class_but_not_an_unused_one(tmp_path):
    read_yolo(tmp_path, "0 .5 .5 .2 .2", "names: [rust, blight]")
    assert YOLODataModule(tmp_path, rename={"Blight": None}).class_names == ["rust"]
    with pytest.raises(DataError, match=r"rename= names \['rsut'\].*'rust'"):
        YOLODataModule(tmp_path, rename={"rsut": None})


def test_an_encoding_is_not_applied_to_files_in_another(tmp_path):
    content = make_voc_xml(make_voc_object("锈病"))
    for stem in "abc":
        write_voc_pair(tmp_path, stem)
    write_file(tmp_path / "a.xml", content.encode("gbk"))
    write_file(
        tmp_path / "b.xml", f'<?xml version="1.0" encoding="GB18030"?>{content}'.encode("gb18030")
    )
    assert VOCDataModule(tmp_path, encoding="gbk").class_names == ["rust", "锈病"]
    write_file(tmp_path / "c.xml", content.encode())
    with pytest.raises(DataError, match=r"c\.xml: is UTF-8, not gbk"):
        VOCDataModule(tmp_path, encoding="gbk")


@pytest.mark.parametrize("count", [4, 100])
@pytest.mark.parametrize("name", ["rsut", "rust"])
def test_outlier_box_does_not_set_image_size(tmp_path, name, count):
    write_image(tmp_path / "a.jpg", (2000, 1500))
    large = "".join(make_voc_object(box=(n, n, 400 + n, 400 + n)) for n in range(count))
    write_file(
        tmp_path / "a.xml", make_voc_xml(large + make_voc_object(name, (5, 5, 8, 8)), size=None)
    )
    assert VOCDataModule(tmp_path).framing.image_size == 352
