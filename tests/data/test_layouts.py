"""Layouts, file names and splits as users bring them."""

import os
import shutil

import pytest
from helpers import (
    BOX,
    get_labels_by_stem,
    list_stems,
    make_voc_object,
    make_voc_xml,
    write_class_directories,
    write_file,
    write_image,
    write_voc_pair,
)

import leafspot
from leafspot import DataError, DataWarning, ImageFolderDataModule, VOCDataModule, YOLODataModule
from leafspot.data.formats.layout import StemIndex


def write_voc_layout(root, **get_split_stems):
    for split, names in get_split_stems.items():
        write_file(
            root / "ImageSets/Main" / f"{split}.txt", "\ufeff" + "\r\n".join(names) + "\r\n\r\n"
        )
        for name in names:
            write_image(root / "JPEGImages" / f"{name}.jpg")
            write_file(root / "Annotations" / f"{name}.xml", make_voc_xml())


def get_split_stems(data):
    return [list_stems(data, split) for split in ("train", "val", "test")]


@pytest.mark.parametrize("subdirectory", ["", "VOCdevkit/VOC2007"])
def test_voc_layout_keeps_its_splits(tmp_path, subdirectory):
    write_voc_layout(
        tmp_path / subdirectory, train=["a b", "c.1"], val=["d"], test=["e"], trainval=["a b", "d"]
    )
    write_file(tmp_path / subdirectory / "ImageSets/Main/rust_train.txt", "e -1")
    write_image(tmp_path / subdirectory / "SegmentationClass/d.png")
    data = VOCDataModule(tmp_path, unlabelled="healthy")
    assert get_split_stems(data) == [["a b", "c.1"], ["d"], ["e"]]
    assert {sample.path.suffix for sample in data.samples()} == {".jpg"}


def test_validation_is_split_from_trainval(tmp_path):
    write_voc_layout(tmp_path, trainval=list("abcdefghi"), test=["z"])
    assert [len(split) for split in get_split_stems(VOCDataModule(tmp_path))] == [8, 1, 1]
    assert list_stems(VOCDataModule(tmp_path), "test") == ["z"]


def test_photo_in_two_lists_is_not_in_test_split(tmp_path):
    write_voc_layout(tmp_path, train=["a"], val=["b"], test=["a", "c"])
    assert get_split_stems(VOCDataModule(tmp_path)) == [["a"], ["b"], ["c"]]


def test_a_photo_in_no_list_is_reported(tmp_path):
    write_voc_layout(tmp_path, train=["a"], val=["b"], other=["c"])
    with pytest.warns(DataWarning, match=r"c\.jpg"):
        assert list_stems(VOCDataModule(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize(
    ("photos", "labels"), [("", ""), ("Images", "Annotations"), ("x/y", "x/y"), ("pics", "marks")]
)
def test_layouts_without_splits_are_read_and_split(tmp_path, photos, labels):
    for index in range(10):
        write_image(tmp_path / photos / f"{index}.jpg")
        write_file(tmp_path / labels / f"{index}.xml", make_voc_xml())
    assert [len(split) for split in get_split_stems(VOCDataModule(tmp_path))] == [8, 1, 1]


@pytest.mark.parametrize(
    ("photos", "labels"), [("{}", "{}"), ("images/{}", "labels/{}"), ("{}/images", "{}/labels")]
)
@pytest.mark.parametrize("names", [("train", "valid", "test"), ("TRAIN", "Validation", "TEST")])
def test_split_directories_with_the_same_stem_in_each(tmp_path, photos, labels, names):
    for index, name in enumerate(names):
        write_image(tmp_path / photos.format(name) / "a.jpg")
        write_file(
            tmp_path / labels.format(name) / "a.xml",
            make_voc_xml(make_voc_object(f"class {index}")),
        )
    data = VOCDataModule(tmp_path)
    # Each class is absent from two splits, and no label shifts.
    assert [data.samples(s)[0].labels.tolist() for s in ("train", "val", "test")] == [[0], [1], [2]]


def test_unusual_names_suffixes_and_system_files(tmp_path):
    names = ["a.JPG", "b.jpeg", "c.PNG", "d.jfif", "e.webp", "f.tif", "g.bmp", "h%20i?.jpg"]
    names += ["茶 叶.jpg", "lá bệnh.v2.jpg", "a.png.jpg"]
    for name in names:
        stem = write_image(tmp_path / name).stem
        write_file(tmp_path / f"{stem}.xml", make_voc_xml(make_voc_object(name)))
    for system_file in (".DS_Store", "._a.xml", "__MACOSX/a.xml", "Thumbs.db", "desktop.ini"):
        write_file(tmp_path / system_file, b"\0\5\x16")
    write_file(tmp_path / ".ipynb_checkpoints/a-checkpoint.xml", make_voc_xml())
    actual = {sample.path.name: sample.names for sample in VOCDataModule(tmp_path).samples()}
    assert actual == {name: [name] for name in names}


def test_label_file_stem_overrides_declared_name(tmp_path):
    for stem in "ab":
        write_image(tmp_path / f"{stem}.jpg")
    write_file(tmp_path / "a.xml", make_voc_xml(make_voc_object("first"), filename="b.jpg"))
    write_file(
        tmp_path / "renamed.xml",
        make_voc_xml(make_voc_object("second"), filename=r"C:\leaves\b.jpg"),
    )
    expected = {"a": [("first", list(BOX))], "b": [("second", list(BOX))]}
    assert get_labels_by_stem(VOCDataModule(tmp_path)) == expected


def test_unlabelled_option_excludes_or_keeps_photos(tmp_path):
    write_voc_pair(tmp_path, "a")
    write_voc_pair(tmp_path, "healthy", "")
    unlabelled_photo = write_image(tmp_path / "bare.jpg")
    with pytest.warns(DataWarning, match=r"bare\.jpg"):
        data = VOCDataModule(tmp_path)
    assert get_labels_by_stem(data) == {"a": [("rust", list(BOX))], "healthy": []}
    assert list(data.audit().left_out.values()) == [[unlabelled_photo]]
    assert get_labels_by_stem(VOCDataModule(tmp_path, unlabelled="healthy"))["bare"] == []


def test_one_error_names_every_invalid_file_and_nothing_is_changed(tmp_path):
    write_voc_layout(tmp_path, train=["good", "gone", "cut", "broken", "resized"], val=["fine"])
    (tmp_path / "JPEGImages/gone.jpg").unlink()
    write_file(tmp_path / "JPEGImages/cut.jpg", b"")
    write_file(tmp_path / "Annotations/broken.xml", "<annotation><object>")
    write_file(tmp_path / "Annotations/resized.xml", make_voc_xml(size=(640, 480)))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(DataError) as error_info:
        VOCDataModule(tmp_path)
    for name in ("gone.xml", "train.txt", "cut.jpg", "broken.xml", "resized.xml"):
        assert name in str(error_info.value)
    with pytest.warns(DataWarning):
        data = VOCDataModule(tmp_path, skip_bad=True, unlabelled="healthy")
    assert (list_stems(data), len(data.audit().skipped)) == (["fine", "good"], 5)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_photos_of_skipped_coco_file_are_not_healthy(tmp_path):
    write_voc_layout(tmp_path / "voc", train=["a", "b"], test=["c"])
    VOCDataModule(tmp_path / "voc").write(tmp_path / "coco", "coco")
    (labels,) = (p for p in (tmp_path / "coco").rglob("*.json") if "c.jpg" in p.read_text())
    labels.write_bytes(labels.read_bytes()[:40])
    with pytest.warns(DataWarning, match="1 photos that an unusable COCO file may list"):
        data = leafspot.COCODataModule(tmp_path / "coco", skip_bad=True, unlabelled="healthy")
    assert sorted(list_stems(data)) == ["a", "b"]


def test_two_photos_for_one_label_file_raise(tmp_path):
    write_voc_pair(tmp_path, "a")
    write_image(tmp_path / "a.png")
    with pytest.raises(DataError, match="could mean"):
        VOCDataModule(tmp_path)


def test_missing_root_raises(tmp_path):
    with pytest.raises(DataError, match="nowhere: there is no such directory"):
        VOCDataModule(tmp_path / "nowhere")


READERS = {"voc": "VOC", "coco": "COCO", "yolo": "YOLO", "labelme": "LabelMe"}


@pytest.mark.parametrize("format", READERS)
def test_a_directory_of_another_format_names_its_datamodule(tmp_path, data, format):
    data.write(tmp_path, format)
    for other in {*READERS.values(), "ImageFolder"} - {READERS[format]}:
        with pytest.raises(DataError, match=f"for {READERS[format]}DataModule"):
            getattr(leafspot, f"{other}DataModule")(tmp_path)


def test_box_reader_rejects_class_directories(tmp_path):
    with pytest.raises(DataError, match="for ImageFolderDataModule"):
        YOLODataModule(write_class_directories(tmp_path, rust=1, blight=1))


@pytest.mark.parametrize("layout", ["{c}", "zip/{c}/day 1", "{s}/{c}", "{c}/{s}"])
def test_class_directories_are_read_as_labels(tmp_path, layout):
    for split in ("train", "val", "test"):
        for name in ("rust", "Leaf blight"):
            write_image(tmp_path / layout.format(s=split, c=name) / f"{split} {name}.jpg")
    data = ImageFolderDataModule(tmp_path)
    assert data.class_names == ["Leaf blight", "rust"]
    assert all(s.path.stem.endswith(s.names[0]) for s in data.samples())
    if "{s}" in layout:
        assert list_stems(data, "test") == ["test Leaf blight", "test rust"]


def test_an_empty_class_directory_is_reported_and_a_single_photo_trains(tmp_path):
    with pytest.warns(DataWarning, match="mildew"):
        data = ImageFolderDataModule(write_class_directories(tmp_path, rust=9, blight=1, mildew=0))
    assert data.class_names == ["blight", "rust"]
    assert data.audit().counts["blight"] == {"train": 1, "val": 0, "test": 0}


def test_the_same_photo_under_two_classes_is_reported(tmp_path):
    write_class_directories(tmp_path, rust=3, blight=3)
    duplicate = shutil.copy(tmp_path / "rust/0.jpg", tmp_path / "blight/twin.jpg")
    assert ImageFolderDataModule(tmp_path).audit().conflicts == [
        [duplicate, tmp_path / "rust/0.jpg"]
    ]


def test_a_changed_photo_is_not_served_from_the_index(tmp_path):
    write_voc_pair(tmp_path, "a")
    VOCDataModule(tmp_path)
    write_image(tmp_path / "a.jpg", (32, 24))
    with pytest.raises(DataError, match="resized"):
        VOCDataModule(tmp_path)


def test_real_exports_load_unchanged(real_data):
    assert len(leafspot.COCODataModule(real_data / "rice-roboflow").samples()) == 699
    polygon_data = YOLODataModule(real_data / "plain-leaves")
    assert polygon_data.audit().photos == {"train": 220, "val": 55, "test": 25}
    assert sum(len(s.boxes) for s in VOCDataModule(real_data / "rice-lesions").samples()) == 2690


def test_split_directories_with_a_prefix_and_masks_in_class_directories(tmp_path):
    for split in ("train", "test"):
        for kind in ("images", "masks"):
            write_image(
                tmp_path / f"maize_{split}/rust/{kind}/{split} {kind}.jpg", seed=len(split + kind)
            )
        write_image(tmp_path / f"maize_{split}/blight/{split}.jpg")
    data = ImageFolderDataModule(tmp_path)
    assert (data.class_names, list_stems(data, "test")) == (
        ["blight", "rust"],
        ["test", "test images"],
    )


def test_trainer_output_and_raw_files_are_excluded(tmp_path):
    for name in ("a.jpg", "runs/detect/train/train_batch0.jpg", "runs/detect/predict/a.jpg"):
        write_image(tmp_path / name)
    write_file(tmp_path / "a.txt", "0 .5 .5 .2 .2")
    write_file(tmp_path / "b.dng", "")
    with pytest.warns(DataWarning, match="RAW"):
        assert list_stems(YOLODataModule(tmp_path, class_names=["rust"])) == ["a"]


def test_orphan_label_file_ignores_equal_stem_in_other_directory(tmp_path):
    write_voc_pair(tmp_path / "rust", "1").unlink()
    write_voc_pair(tmp_path / "rust", "2")
    write_image(tmp_path / "healthy/1.jpg")
    with pytest.raises(DataError, match=r"1\.xml: has no photo"):
        VOCDataModule(tmp_path)


def test_a_directory_of_healthy_photos_beside_a_voc_layout(tmp_path):
    write_image(tmp_path / "JPEGImages/a.jpg")
    write_file(tmp_path / "Annotations/a.xml", make_voc_xml())
    write_image(tmp_path / "healthy/b.jpg")
    with pytest.warns(DataWarning, match=r"b\.jpg"):
        VOCDataModule(tmp_path)
    assert list_stems(VOCDataModule(tmp_path, unlabelled="healthy")) == ["a", "b"]


def write_yolo_photos(root, directory, names, label_directory=None):
    for name in names:
        write_image(root / directory / f"{name}.jpg")
        write_file(root / (label_directory or directory) / f"{name}.txt", "0 .5 .5 .2 .2")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "path: sets/leaf\ntrain: may\nval: june\nnames: [rust]"),
        ("data.yaml", "path: D:\\old\\sets\\leaf\ntrain: [may]\nvalidation: june\nnc: 1"),
        ("config/data.yaml", "path: ../sets\ntrain: leaf/may\nval: leaf/june\ntest: ../test"),
        ("obj.data", "classes = 1\ntrain = data/first.txt\nvalid = data/second.txt # held out"),
    ],
)
def test_yolo_settings_state_the_splits(tmp_path, name, content):
    write_yolo_photos(tmp_path, "sets/leaf/may", "ab")
    write_yolo_photos(tmp_path, "sets/leaf/june", "cd")
    write_file(tmp_path / "first.txt", "data/sets/leaf/may/a.jpg\ndata/sets/leaf/may/b.jpg")
    write_file(tmp_path / "second.txt", "data/sets/leaf/june/c.jpg\ndata/sets/leaf/june/d.jpg")
    write_file(tmp_path / "obj.names", "rust")
    write_file(tmp_path / name, content)
    assert get_split_stems(YOLODataModule(tmp_path)) == [["a", "b"], ["c", "d"], []]


def test_yolo_splits_that_cannot_be_found_are_not_replaced(tmp_path):
    write_yolo_photos(tmp_path, "may", "ab")
    write_file(tmp_path / "data.yaml", "train: D:/old/april\nval: D:/old/july\nnames: [rust]")
    assert list_stems(YOLODataModule(tmp_path)) == [
        "a",
        "b",
    ]  # one directory cannot hold two splits
    write_yolo_photos(tmp_path, "june", "cd")
    with pytest.raises(DataError, match=r"data\.yaml: names .*april.*not found"):
        YOLODataModule(tmp_path)


@pytest.mark.parametrize(
    ("path", "row"),
    [
        ("ImageSets/Main/rust_{}.txt", "{}.jpg 1"),
        ("ImageSets/Main/rust_{}.txt", "{} -1"),
        ("ImageSets/Segmentation/{}.txt", "{}"),
        ("{}_list.txt", "{1}/{0}.jpg {1}/{0}.xml"),
        ("splits/{}.txt", "./{1}/{0}.jpg"),
    ],
)
@pytest.mark.parametrize("reader", [VOCDataModule, YOLODataModule, ImageFolderDataModule])
@pytest.mark.filterwarnings("ignore:Left out . class directories without photos")
def test_split_lists_of_other_tools(tmp_path, reader, path, row):
    for split, names in {"train": ["a", "b 1"], "val": ["c", "d"]}.items():
        pairs = list(zip(names, ("rust", "blight"), strict=True))
        write_file(tmp_path / path.format(split), "\n".join(row.format(*pair) for pair in pairs))
        for name, directory in pairs:
            write_voc_pair(tmp_path / directory, name)
            write_yolo_photos(tmp_path, directory, [name])
    write_file(tmp_path / "classes.txt", "rust")
    write_file(tmp_path / "logs/train.txt", "epoch 1")
    write_file(tmp_path / "test_predictions.txt", "a.jpg rust 0.9")
    actual = get_split_stems(reader(tmp_path))
    assert [sorted(names) for names in actual] == [["a", "b 1"], ["c", "d"], []]


@pytest.mark.parametrize(
    "layout",
    [
        {"": (1, 9)},
        {"train": (9, 0), "val": (0, 2)},
        {"plot1": (9, 0), "plot2": (0, 2)},
    ],
)
def test_many_missing_yolo_files_are_ambiguous(tmp_path, layout):
    write_file(tmp_path / "classes.txt", "rust")
    for name, (labelled_count, missing_count) in layout.items():
        write_yolo_photos(tmp_path / name, "images", range(labelled_count), "labels")
        for index in range(missing_count):
            write_image(tmp_path / name / f"images/bare{index}.jpg")
    with pytest.raises(DataError, match=r'bare0\.jpg: is one of \d photos.*unlabelled="skip"'):
        YOLODataModule(tmp_path)
    assert "bare0" in list_stems(YOLODataModule(tmp_path, unlabelled="healthy"))
    for options in ({"unlabelled": "skip"}, {"skip_bad": True}):
        with pytest.warns(DataWarning):
            assert all(len(s.boxes) for s in YOLODataModule(tmp_path, **options).samples())


def test_yolo_treats_few_unlabelled_photos_as_healthy_and_skips_masks(tmp_path):
    write_yolo_photos(tmp_path, "", "abcdefgh")
    for name in ("x.jpg", "y.jpg", "a_mask.png", "masks/b.png", "c.result.jpg"):
        write_image(tmp_path / name)
    assert list_stems(YOLODataModule(tmp_path, class_names=["rust"])) == list("abcdefghxy")


def test_a_label_file_pairs_with_the_nearest_directory(tmp_path):
    write_file(tmp_path / "may/labels/0.xml", make_voc_xml())
    expected = write_image(tmp_path / "may/pictures/0.jpg")
    write_image(tmp_path / "may/pictures/1.jpg")
    write_image(tmp_path / "june/images/0.jpg")
    with pytest.warns(DataWarning):
        assert [sample.path for sample in VOCDataModule(tmp_path).samples()] == [expected]
    expected.unlink()
    with pytest.raises(DataError, match=r"0\.xml: has no photo"):
        VOCDataModule(tmp_path)


@pytest.mark.parametrize(
    ("photos", "labels"), [("{}/pictures", "{}/labels"), ("all/pictures/{}", "all/boxes/{}")]
)
def test_pairing_compares_one_photo_for_each_label_file(tmp_path, monkeypatch, photos, labels):
    plots = [f"plot{index}" for index in range(20)]
    for plot in plots:
        write_image(tmp_path / photos.format(plot) / "0.jpg")
        write_file(tmp_path / labels.format(plot) / "0.xml", make_voc_xml(make_voc_object(plot)))
    candidates, find_photos = [], StemIndex.find_photos

    def record_candidates(*arguments):
        candidates.extend(actual := find_photos(*arguments))
        return actual

    monkeypatch.setattr(StemIndex, "find_photos", record_candidates)
    assert all(s.names[0] in s.path.parts for s in VOCDataModule(tmp_path).samples())
    assert len(candidates) == len(plots)


def write_coco(path, *names):
    images = [{"id": index, "file_name": name} for index, name in enumerate(names)]
    annotations = [{"image_id": 0, "category_id": 1, "bbox": [2, 2, 9, 9]}]
    categories = [{"id": 1, "name": "rust"}]
    write_file(path, {"images": images, "annotations": annotations, "categories": categories})


def test_masks_are_never_coco_photos(tmp_path):
    expected = write_image(tmp_path / "images/a.jpg")
    write_image(tmp_path / "masks/a.png")
    write_coco(tmp_path / "labels.json", "a.png", "masks/a.png")
    write_file(tmp_path / "broken.json", "{")
    with pytest.warns(DataWarning):
        data = leafspot.COCODataModule(tmp_path, skip_bad=True)
    assert [sample.path for sample in data.samples()] == [expected]
    assert not data.audit().left_out
    expected.unlink()
    write_image(tmp_path / "images/b.jpg")
    with pytest.raises(DataError, match=r"lists 'a\.png', which has no photo"):
        leafspot.COCODataModule(tmp_path)


def test_orphan_coco_entry_ignores_equal_stem_in_other_directory(tmp_path):
    write_image(tmp_path / "may/1.jpg")
    write_image(tmp_path / "june/0.jpg")
    write_coco(tmp_path / "labels.json", "may/0.jpg")
    with pytest.raises(DataError, match="has no photo"):
        leafspot.COCODataModule(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("train_dataset", "test_dataset"),
        ("Training Leaves", "Testing Leaves"),
        ("RiceTrainV2", "RiceTestV2"),
        ("1_train_aug", "test"),
    ],
)
def test_split_directories_with_other_words_in_their_names(tmp_path, names):
    for name in names:
        write_class_directories(tmp_path / name, rust=2, blight=2)
    data = ImageFolderDataModule(tmp_path)
    assert data.class_names == ["blight", "rust"]
    assert [sample.path.parts[-3] for sample in data.samples("test")] == [names[1]] * 4


def test_a_broken_link_to_a_class_directory_is_an_error(tmp_path):
    write_class_directories(tmp_path, rust=1, blight=1)
    (tmp_path / "mildew").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="mildew"):
        ImageFolderDataModule(tmp_path)


@pytest.mark.parametrize("unreadable", ["images", "labels"])
def test_an_unreadable_subdirectory_is_an_error(tmp_path, monkeypatch, unreadable):
    write_yolo_photos(tmp_path / "may", "images", "abc", "labels")
    write_yolo_photos(tmp_path / "june", "images", "d", "labels")
    scandir, denied = os.scandir, str(tmp_path / "june" / unreadable)

    def deny_access(path):  # permission bits do not stop root
        if str(path) == denied:
            raise PermissionError(13, "Permission denied", denied)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    with pytest.raises(DataError, match=f"{unreadable}: .*Permission denied"):
        YOLODataModule(tmp_path, class_names=["rust"], skip_bad=True)
