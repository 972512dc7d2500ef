"""What the dataset base gives every kind of dataset, and what a model's request changes."""

import io
import os
import pickle
from types import SimpleNamespace

import albumentations
import numpy as np
import pytest
import torch
from helpers import (
    GREEN,
    PAPER,
    make_ellipse_mask,
    make_synthetic_image,
    make_test_trainer,
    make_voc_object,
    make_voc_xml,
    write_file,
    write_image,
)
from lightning import LightningModule
from PIL import Image
from torch.utils.data import Subset

from leafspot import (
    ClassificationDataModule,
    DataWarning,
    Framing,
    ImageFolderDataModule,
    LabelMeDataModule,
    MaskDataModule,
    PlainLeavesDataModule,
    VOCDataModule,
)
from leafspot.data.datasets import augmentation
from leafspot.data.datasets.masks import MaskDataset
from leafspot.data.modules import loaders
from leafspot.structures import DataRequest, FeatureEncoder, LeafExtractor

SIZE, BOX = (96, 64), (8, 6, 56, 40)
LEAF, LESION = make_ellipse_mask(SIZE, BOX), make_ellipse_mask(SIZE, (14, 14, 30, 28))
FLIP = [albumentations.HorizontalFlip(p=1)]
KINDS = {
    "boxes": (VOCDataModule, {"zoom": 1}),
    "masks": (MaskDataModule, {"lesion": 2, "with_boxes": True}),
    "classes": (ImageFolderDataModule, {"image_size": 32}),
    "collages": (PlainLeavesDataModule, {"image_size": 32}),
}


@pytest.fixture(scope="module")
def leaf_root(tmp_path_factory):
    """Photos that every DataModule can read. `test/c` is a duplicate of `train/a`."""
    root = tmp_path_factory.mktemp("kinds")
    for name, seed in {"train/a": 0, "train/b": 1, "val/d": 2, "test/c": 0, "test/e": 3}.items():
        pixels = make_synthetic_image(SIZE, PAPER, (LEAF, GREEN))
        texture = np.random.default_rng(seed).uniform(0.3, 1.2, (16, 24)).repeat(4, 0).repeat(4, 1)
        pixels[LEAF] = (pixels * texture[..., None])[LEAF]
        stem = root / name.replace("/", "/smut/" if seed % 2 else "/rust/")
        write_file(stem.with_suffix(".xml"), make_voc_xml(make_voc_object(box=BOX), SIZE))
        Image.fromarray(pixels).save(f"{stem}.png")
        Image.fromarray(LEAF.astype(np.uint8) + LESION).save(f"{stem}_mask.png")
    return root


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def make_data(leaf_root, kind):
    data_class, defaults = KINDS[kind]
    return lambda **options: data_class(leaf_root, **defaults | options)


def attach_model(data, request, stage="fit", device="cpu"):
    """Give `data` a mock Trainer whose model has only `make_data_request`, and is read-only."""
    model = type("Model", (), {"__slots__": (), "make_data_request": lambda _: request})()
    data.trainer = SimpleNamespace(
        lightning_module=model,
        state=SimpleNamespace(fn=stage),
        strategy=SimpleNamespace(root_device=torch.device(device)),
        num_devices=1,
    )
    return data


def get_seeded_item(dataset):
    torch.manual_seed(0)
    return dataset[0]


def test_audit_reports_duplicates_across_splits(make_data):
    audit = make_data().audit()
    assert audit.photos == {"train": 2, "val": 1, "test": 2}
    assert [[path.stem for path in paths] for paths in audit.leaks] == [["c", "a"]]


def test_fingerprints_exclude_fitted_photos_from_test_loader(make_data):
    data = make_data()
    assert len(data.dataset("train").info.fingerprints) == 2
    fold = next(f for f in data.folds(4) if "b" in [s.path.stem for s in f.samples("test")])
    request = DataRequest(fit_fingerprints={"train": data.dataset("train").info.fingerprints})
    assert "b" in [sample.path.stem for sample in fold.dataset("test").samples]
    with pytest.warns(DataWarning, match="left out"):
        assert "b" not in [entry.path.stem for entry in fold.held_out("test", request)]
    request = DataRequest(fit_fingerprints={"train": data.dataset("val").info.fingerprints})
    with pytest.warns(DataWarning, match="1 of 1 val"):
        assert attach_model(data, request).val_dataloader() == []


def test_augment_transforms_image_and_target_in_train_only(make_data, kind):
    data, reference = make_data(augment=FLIP), make_data(augment=[albumentations.NoOp()])
    image, target = get_seeded_item(data.dataset("train"))
    expected_image, expected = get_seeded_item(reference.dataset("train"))
    assert torch.allclose(image, expected_image.flip(2), atol=0.01)
    assert not torch.allclose(image, expected_image, atol=0.1)
    if kind == "masks":
        assert np.array_equal(target["mask"], LEAF[:, ::-1])
        assert np.array_equal(target["lesions"], LESION[:, ::-1])
        assert target["box"].tolist() == [40, 6, 88, 40]
    elif kind != "classes":
        x1, y1, x2, y2 = expected["boxes"].T
        width = image.shape[2]
        assert torch.allclose(target["boxes"], torch.stack([width - x2, y1, width - x1, y2], 1))
    assert torch.equal(data.dataset("val")[0][0], reference.dataset("val")[0][0])


def test_default_augmentation_keeps_masks_aligned(leaf_root):
    dataset, masks = MaskDataModule(leaf_root, lesion=2).dataset("train"), set()
    for _ in range(30):
        image, target = dataset[0]
        assert torch.equal(image.mean(0) < 0.68, target["mask"])
        masks.add(target["lesions"].numpy().tobytes())
    assert len(masks) > 4


@pytest.mark.parametrize(("cache_gb", "expected_count"), [(1, 1), (0, 2)])
def test_cache_decodes_each_image_once(make_data, monkeypatch, cache_gb, expected_count):
    dataset, decoded = make_data(cache_gb=cache_gb).dataset("train"), []
    decode = dataset.decode_image
    monkeypatch.setattr(dataset, "decode_image", lambda i: decoded.append(i) or decode(i))
    torch.testing.assert_close(get_seeded_item(dataset), get_seeded_item(dataset))
    assert len(decoded) == expected_count


def test_workers_yield_same_batches_and_fill_shared_cache(make_data):
    loader = make_data(num_workers=1, batch_size=1).val_dataloader()
    expected = next(iter(make_data(batch_size=1).val_dataloader()))
    torch.testing.assert_close(next(iter(loader)), expected)
    assert loader.num_workers == 1 and loader.dataset.cache.filled[0]


def test_dataset_is_picklable_during_a_run(make_data):
    dataset = attach_model(make_data(), DataRequest()).train_dataloader().dataset
    unpickled = pickle.loads(pickle.dumps(dataset))
    torch.testing.assert_close(get_seeded_item(unpickled), get_seeded_item(dataset))


def test_default_workers_require_shared_memory(make_data, monkeypatch):
    def fail_allocation(tensor):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device")

    monkeypatch.setattr(loaders, "suggested_max_num_workers", lambda _: 3)
    data = attach_model(make_data(), DataRequest())
    assert data.train_dataloader().num_workers == 0  # the cache holds every image
    assert attach_model(data, DataRequest(), device="cuda").train_dataloader().num_workers == 3
    monkeypatch.setattr(torch.Tensor, "share_memory_", fail_allocation)
    assert data.train_dataloader().num_workers == 0


def test_plot_draws_every_kind(make_data):
    assert make_data().plot("train", 2).width > 2 * 32


def test_mask_dataset_rasterises_polygons(tmp_path):
    write_image(tmp_path / "a.png", SIZE)
    square = [[8, 8], [24, 8], [24, 32], [8, 32]]
    shapes = [{"label": "rust", "shape_type": "polygon", "points": square}]
    write_file(tmp_path / "a.json", {"imagePath": "a.png", "shapes": shapes})
    info = LabelMeDataModule(tmp_path).dataset("train").info
    _, target = MaskDataset(info.samples, info, 1e6, augmentation.Augmenter(FLIP), 48)[0]
    expected = np.zeros((32, 48), bool)
    expected[4:16, 36:44] = True
    assert np.array_equal(target["lesions"], expected) and target["mask"].all()


def test_collages_use_background_photos(leaf_root, tmp_path):
    Image.new("RGB", (90, 60), "blue").save(tmp_path / "field.png")
    dataset = PlainLeavesDataModule(leaf_root, image_size=32, backgrounds=tmp_path).dataset("val")
    is_blue = [(dataset[i][0][:2].sum(0) == 0).any() for i in range(20)]
    assert sum(is_blue[1::2]) >= 7 and not any(is_blue[::2])


def test_request_affects_loaders_and_not_dataset(leaf_root):
    encoder = FeatureEncoder(lambda images: torch.ones(len(images), 5), (int, ""), 2, lambda: True)
    extractor = LeafExtractor(lambda paths: [None] * len(paths), "key", 64)
    request = DataRequest(Framing(48, 48), leaf_extractor=extractor, encoder=encoder)
    data = attach_model(ImageFolderDataModule(leaf_root), request)
    loader = data.train_dataloader()
    assert next(iter(loader))[0].shape == (2, 5) and loader.dataset.info.is_leaf_extracted
    dataset = data.dataset("train")
    assert dataset[0][0].shape == (3, 320, 320) and not dataset.info.is_leaf_extracted


@pytest.mark.parametrize(("stage", "expected_width"), [("fit", 96), ("test", 48)])
def test_model_scale_applies_after_fit_only(leaf_root, stage, expected_width):
    data = attach_model(VOCDataModule(leaf_root), DataRequest(Framing(48, 48)), stage)
    assert data.val_dataloader().dataset[0][0].shape[2] == expected_width
    assert data.dataset("val")[0][0].shape[2] == 96


def test_plain_lightning_module_gets_default_request(leaf_root):
    class Model(LightningModule):
        image_size = 48  # not part of any request

        def test_step(self, batch):
            self.shape = batch[0].shape

    make_test_trainer().test(model := Model(), ImageFolderDataModule(leaf_root), verbose=False)
    assert model.shape == (1, 3, 320, 320)


def test_folds_and_loaders_keep_subclass_behaviour(leaf_root):
    class FirstPhoto(VOCDataModule):
        def __init__(self):
            super().__init__(leaf_root, batch_size=7)

        def dataset(self, split):
            return Subset(super().dataset(split), [0])

    loader = FirstPhoto().folds(2)[0].test_dataloader()
    assert (len(loader.dataset), loader.batch_size) == (1, 7)


def test_overridden_dataset_keeps_model_scale_and_exclusions(leaf_root):
    class WrappedDataModule(ImageFolderDataModule):
        def dataset(self, split):
            return Subset(dataset := super().dataset(split), range(len(dataset)))

    data = WrappedDataModule(leaf_root, augment=False)
    fingerprints = ImageFolderDataModule(leaf_root).dataset("val").info.fingerprints
    encoder = FeatureEncoder(lambda images: torch.ones(len(images), 5), (int, ""), 2, lambda: True)
    attach_model(data, DataRequest(Framing(48, 48), {"train": fingerprints}, encoder=encoder))
    assert next(iter(data.train_dataloader()))[0].shape == (2, 3, 48, 48)
    with pytest.warns(DataWarning, match="1 of 1 val samples"):
        assert data.val_dataloader() == []
    assert data.dataset("val")[0][0].shape == (3, 320, 320)


def test_derived_modules_inherit_loading_settings(leaf_root):
    crops = VOCDataModule(leaf_root, seed=3, cache_gb=0.25, batch_size=2).crops()
    assert (crops.root, crops.seed, crops.cache_gb, crops.batch_size) == (leaf_root, 3, 0.25, 16)
    assert not hasattr(crops, "framing")
    assert len(ClassificationDataModule(crops.catalog, repeats=3).train_dataloader().dataset) == 6
    with pytest.raises(ValueError, match="root is a Catalog"):
        ClassificationDataModule(crops.catalog, rename={"rust": "smut"})


def test_import_albumentations_restores_environment(monkeypatch):
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE", raising=False)
    assert augmentation.import_albumentations.__wrapped__() is albumentations
    assert "NO_ALBUMENTATIONS_UPDATE" not in os.environ


def test_unpickling_augmenter_disables_update_check_before_import(monkeypatch):
    """A worker that imported albumentations by unpickling a transform would connect to PyPI."""
    content, events = pickle.dumps(augmentation.Augmenter(FLIP)), []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            events.append(module.split(".")[0])
            return super().find_class(module, name)

    monkeypatch.setattr(
        augmentation, "import_albumentations", lambda: events.append("import") or albumentations
    )
    assert "HorizontalFlip" in repr(Unpickler(io.BytesIO(content)).load())
    assert events.index("import") < events.index("albumentations")
