import albumentations
import numpy as np
import pytest
import torch
from helpers import make_voc_object, make_voc_xml, write_file, write_image, write_voc_pair
from PIL import Image
from rich.console import Console
from torch.utils.data import DataLoader

from leafspot import Framing, ImprovedFasterRCNN, VOCDataModule
from leafspot.data.datasets.augmentation import Augmenter
from leafspot.data.datasets.base import ImageCache

ALL_TRAIN = {"split": (1, 0, 0)}


def write_white_box(directory, size, box):
    image = Image.new("RGB", size)
    image.paste("white", box)
    image.save(directory / "a.png")
    write_file(directory / "a.xml", make_voc_xml(make_voc_object(box=box), size))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_size": 600, "window": 128},
        {"augment": [albumentations.Affine(translate_px=(-20, 20), p=1)]},
    ],
)
def test_augmentation_keeps_boxes_aligned_with_pixels(tmp_path, options):
    write_white_box(tmp_path, (600, 400), (100, 80, 180, 120))
    loader, checked_count = VOCDataModule(tmp_path, **options, **ALL_TRAIN).train_dataloader(), 0
    for _ in range(20):
        for images, targets in loader:
            for image, target in zip(images, targets, strict=True):
                rows, columns = (image[0] > 0.66).nonzero().T
                if len(target["boxes"]) and not target["iscrowd"][0]:
                    actual_box = torch.stack(
                        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                    )
                    assert (actual_box - target["boxes"][0]).abs().max() <= 1.5
                    checked_count += 1
    assert checked_count >= 10


@pytest.mark.parametrize("worker_count", [0, 2])
def test_augmentation_is_seeded_and_differs_by_worker_and_epoch(tmp_path, worker_count):
    for index in range(4):
        write_voc_pair(tmp_path, index, seed=1)

    def collect_two_epochs():
        torch.manual_seed(3)
        data = VOCDataModule(tmp_path, batch_size=1, num_workers=worker_count, **ALL_TRAIN)
        loader = data.train_dataloader()
        return [images[0].numpy().tobytes() for _ in range(2) for images, _ in loader]

    draws = collect_two_epochs()
    assert len(set(draws)) == 8
    assert draws == collect_two_epochs()


def test_dataset_works_in_custom_dataloader(data):
    image, target = next(iter(DataLoader(data.dataset("val"), batch_size=None)))
    sample = data.samples("val")[0]
    assert torch.equal(target["boxes"], sample.boxes)
    assert np.array_equal((image * 255).round().permute(1, 2, 0), Image.open(sample.path))


def test_image_cache_respects_max_bytes_and_decodes_once():
    cache, decoded = ImageCache([(10, 10)] * 5, max_bytes=700), []

    def decode(index):
        decoded.append(index)
        return np.full((10, 10, 3), index, np.uint8)

    for index in [0, 1, 2] * 2:
        assert (cache.load(index, decode) == index).all()
    assert (cache.buffer.numel(), decoded) == (600, [0, 1, 2, 2])


@pytest.mark.parametrize(
    ("box_size", "expected"),
    [(400, Framing(352, 352)), (40, Framing(480, 480)), (6, Framing(2000, 512))],
)
def test_default_framing_resolves_small_boxes(tmp_path, box_size, expected):
    write_white_box(tmp_path, (2000, 1500), (100, 100, 100 + box_size, 100 + box_size))
    assert VOCDataModule(tmp_path).framing == expected


@pytest.mark.parametrize(
    ("long_side", "box_size", "expected"),
    [(256, 20, 256), (256, 8, 256), (256, 6, 384), (200, 2, 400), (400, 3, 512), (640, 3, 640)],
)
def test_small_photos_are_enlarged_only_for_small_boxes(tmp_path, long_side, box_size, expected):
    write_white_box(tmp_path, (long_side, 150), (100, 100, 100 + box_size, 100 + box_size))
    data = VOCDataModule(tmp_path, split=(1, 0, 0), augment=False)
    assert data.framing == Framing(expected, expected)
    image, target = data.dataset("train")[0]
    assert image.shape[2] == expected
    assert target["boxes"][0, 0] == pytest.approx(100 * expected / long_side)


def test_suggest_anchors_spans_box_sizes_and_builds_model(tmp_path):
    write_image(tmp_path / "a.jpg", (256, 256))
    boxes = [
        (n, n, n + 2 * box_size, n + box_size // 2) for n in range(20) for box_size in (10, 80)
    ]
    write_file(
        tmp_path / "a.xml",
        make_voc_xml("".join(make_voc_object(box=box) for box in boxes), size=None),
    )
    anchors = VOCDataModule(tmp_path).suggest_anchors(4)
    assert anchors == {"anchor_sizes": [10, 20, 40, 80], "anchor_ratios": [0.25, 1, 4]}
    model = ImprovedFasterRCNN(["rust"], pretrained=False, **anchors)
    assert sum(len(shapes) for shapes in model.rpn.anchor_shapes.values()) == 12


def test_crops_and_photo_labels_preserve_splits(tmp_path):
    write_voc_pair(
        tmp_path / "train", "a", make_voc_object("rust", (0, 0, 9, 9)) + make_voc_object("spot")
    )
    write_voc_pair(tmp_path / "val", "b", "")
    write_voc_pair(
        tmp_path / "test",
        "c",
        make_voc_object() + make_voc_object("spot", extra="<difficult>1</difficult>"),
    )
    data = VOCDataModule(tmp_path)
    crops = data.crops(margin=0, image_size=20, augment=False)
    assert [[s.names for s in crops.samples(x)] for x in ("train", "test")] == [
        [["rust"], ["spot"]],
        [["rust"]],
    ]
    expected = (
        Image.open(tmp_path / "test/c.jpg")
        .crop((10, 8, 30, 20))
        .resize((20, 20), Image.Resampling.BILINEAR)
    )
    assert np.array_equal((crops.dataset("test")[0][0] * 255).round().permute(1, 2, 0), expected)
    photo_labels = data.photo_labels()
    assert photo_labels.class_names == ["healthy", "rust", "spot"]
    assert [photo_labels.samples(x)[0].names for x in ("train", "val")] == [["spot"], ["healthy"]]


def test_photo_labels_ignores_healthy_leaf_boxes(tmp_path):
    write_voc_pair(
        tmp_path, "a", make_voc_object("Healthy leaf", (0, 0, 60, 40)) + make_voc_object("rust")
    )
    write_voc_pair(tmp_path, "b", make_voc_object("Healthy leaf"))
    photo_labels = VOCDataModule(tmp_path).photo_labels()
    assert [sample.names for sample in photo_labels.samples()] == [["rust"], ["healthy"]]


def test_audit_and_plot_escape_class_names(tmp_path):
    name = "[/red] <b>$x$ 锈病"
    write_voc_pair(tmp_path, "a", make_voc_object(name.replace("<", "&lt;")))
    data, console = VOCDataModule(tmp_path), Console(record=True, width=100)
    console.print(data.audit())
    assert name in console.export_text() and name in str(data.audit())
    assert "&lt;b&gt;" in data.audit()._repr_html_() and "<b>" not in data.audit()._repr_html_()
    assert data.audit().box_sides[name] == pytest.approx([240**0.5] * 3)
    assert sorted(data.plot().size) == [52, 68]
    assert data.crops(image_size=32).plot().size == (36, 36)


def test_default_framing_resolves_rare_class_of_small_boxes(tmp_path):
    write_image(tmp_path / "a.jpg", (2000, 1500))
    patches = "".join(make_voc_object("blight", (n, n, 400 + n, 400 + n)) for n in range(100))
    spots = "".join(make_voc_object("rust", (n, 0, 18 + n, 18)) for n in range(5))
    write_file(tmp_path / "a.xml", make_voc_xml(patches + spots, size=None))
    assert VOCDataModule(tmp_path).framing.image_size == 1024


@pytest.mark.parametrize(("is_one_of", "expected_count"), [(False, 4), (True, 2)])
def test_transforms_draw_independently(is_one_of, expected_count):
    probability = 1 if is_one_of else 0.5
    flips = [
        albumentations.HorizontalFlip(p=probability),
        albumentations.VerticalFlip(p=probability),
    ]
    augmenter = Augmenter(albumentations.OneOf(flips, p=1) if is_one_of else flips, False)
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    views = [augmenter.transform_image(pixels, np.random.default_rng(n)) for n in range(60)]
    assert len({view.tobytes() for view in views}) == expected_count
