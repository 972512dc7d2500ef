import copy

import numpy as np
import pytest
import torch
from helpers import (
    BROWN,
    GREEN,
    PAPER,
    QUIET,
    TINY,
    StubDetector,
    compute_mask_iou,
    make_ellipse_mask,
    make_synthetic_image,
    make_test_trainer,
    write_image,
)
from lightning import Callback
from lightning.pytorch.tuner import Tuner
from PIL import Image
from torch.utils.data import DataLoader

from leafspot import (
    ChanVeseSegmenter,
    ClassHead,
    CompactClassifier,
    DataWarning,
    FieldDiagnoser,
    ImageFolderDataModule,
    LeafLocator,
    PlainLeavesDataModule,
    TransferClassifier,
    evaluate,
    make_trainer,
)
from leafspot.images.conversion import to_float, to_tensor

SIZE, BOX = (128, 96), (30, 20, 100, 80)
LEAF = make_ellipse_mask(SIZE, BOX)
IMAGE = make_synthetic_image(SIZE, PAPER, (LEAF, GREEN))


@pytest.fixture(scope="module")
def plain_root(tmp_path_factory):
    """Leaves on paper in two class directories. Each file's name holds its true box."""
    root, rng = tmp_path_factory.mktemp("plain"), np.random.default_rng(0)
    for name, colour in {"healthy": GREEN, "spotted": BROWN}.items():
        (root / name).mkdir()
        for _ in range(10):
            box = rng.integers((4, 4, 85, 65), (45, 30, 124, 92))
            corner = rng.integers((50, 35), (65, 45))
            lesion = make_ellipse_mask(SIZE, (*corner, *corner + 16))
            green = GREEN + rng.integers(-20, 20, 3)
            image = make_synthetic_image(
                SIZE, PAPER, (make_ellipse_mask(SIZE, box), green), (lesion, colour)
            )
            Image.fromarray(image).save(root / name / f"{'_'.join(map(str, box))}.png")
    return root


def test_plain_background_photos_get_boxes_without_labels(plain_root):
    for sample in PlainLeavesDataModule(plain_root).samples():
        expected = list(map(int, sample.path.stem.split("_")))
        assert sample.boxes[0].tolist() == pytest.approx(expected, abs=2)


def test_photos_without_a_plain_background_are_excluded(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "plain.png")
    write_image(tmp_path / "busy.png")
    with pytest.warns(DataWarning, match=r"plain background.*busy"):
        assert len(PlainLeavesDataModule(tmp_path).samples()) == 1


def test_a_locator_learns_from_pasted_leaves(plain_root):
    locator = LeafLocator(anchor_sizes=(32, 64), width=32)
    data = PlainLeavesDataModule(plain_root, image_size=96)
    (trainer := make_test_trainer(max_steps=110, check_val_every_n_epoch=2)).fit(locator, data)
    assert trainer.callback_metrics["val_map_50"] > 0.5  # on collages of held-out leaves
    assert locator.predict(IMAGE, score_threshold=0)[0].names[0] == "leaf"


def test_a_locator_takes_boxes_of_any_class(data):
    locator = LeafLocator(**TINY)
    make_test_trainer(max_steps=2).fit(locator, data)
    assert list(evaluate(locator, data).per_class) == ["leaf"]


class InputRecorder(CompactClassifier):
    def __init__(self, names):
        super().__init__(names)
        self.inputs = []

    def extract_features(self, images):
        self.inputs += map(to_float, images)
        return super().extract_features(images)


@pytest.mark.parametrize("use_custom_loader", [False, True])
def test_classifier_inputs_match_in_training_and_prediction(tmp_path, use_custom_loader):
    (tmp_path / "a").mkdir()
    Image.fromarray(IMAGE).save(tmp_path / "a/leaf.png")
    model = FieldDiagnoser(StubDetector(BOX), ChanVeseSegmenter(), InputRecorder(["a"]))
    loader = DataLoader([(to_float(to_tensor(IMAGE)), 0)])
    data = loader if use_custom_loader else ImageFolderDataModule(tmp_path, augment=False)
    make_test_trainer(max_steps=1, limit_val_batches=0).fit(model, data)
    model.predict(tmp_path)
    training_input, prediction_input = (
        model.classifier._stack_images([i])[0] for i in model.classifier.inputs
    )
    assert (training_input - prediction_input).abs().mean() < 0.005
    assert prediction_input[:, 0, 0].tolist() == [0, 0, 0]
    assert (prediction_input[:, 32, 32] * 255).tolist() == pytest.approx(GREEN, abs=10)


def test_checkpoint_restores_all_stages(plain_root):
    data, locator = ImageFolderDataModule(plain_root), LeafLocator(**TINY, score_threshold=0)
    before = copy.deepcopy(locator.state_dict())
    classifier = TransferClassifier(data.class_names, **TINY, image_size=48)
    model = FieldDiagnoser(locator, ChanVeseSegmenter(), classifier)
    trainer = make_trainer(max_epochs=2, **QUIET)
    trainer.fit(model, data)
    torch.testing.assert_close(locator.state_dict(), before)
    assert locator.rpn.hidden[0].weight.requires_grad
    assert classifier.temperature != 1 and len(model.history) == 2

    path = trainer.checkpoint_callback.best_model_path
    loaded = FieldDiagnoser.load_from_checkpoint(path)
    assert loaded.get_config() == model.get_config()
    assert loaded.predict(IMAGE)[0].probabilities == model.predict(IMAGE)[0].probabilities != {}
    with pytest.warns(DataWarning, match="left out"):
        report = evaluate(loaded, ImageFolderDataModule(plain_root, split=(0, 0, 1)))
    assert report.metrics["samples"] == len(data.samples("test"))
    no_locator = FieldDiagnoser.load_from_checkpoint(path, locator=None)
    assert compute_mask_iou(no_locator.predict(IMAGE)[0].mask, LEAF) > 0.95


def test_fit_learns_from_extracted_leaves(plain_root):
    data = ImageFolderDataModule(plain_root, split=(0.7, 0, 0.3), augment=False)
    model = FieldDiagnoser(None, ChanVeseSegmenter(), CompactClassifier(data.class_names))
    make_test_trainer(max_epochs=60).fit(model, data)
    assert evaluate(model, data).raw_metrics["accuracy"] > 0.8


def test_each_stage_is_optional_and_replaceable():
    class FullImageSegmenter:
        def segment(self, image, box):
            return np.ones(image.shape[:2])

    classifier = CompactClassifier(["a", "b"])
    (unsegmented,) = FieldDiagnoser(None, None, classifier).predict(IMAGE)
    assert unsegmented.probabilities == pytest.approx(classifier.predict(IMAGE)[0].probabilities)
    (boxed,) = FieldDiagnoser(StubDetector(BOX), None, classifier).predict(IMAGE)
    assert boxed.box.tolist() == list(BOX) and boxed.mask.sum() == 70 * 60
    assert np.array_equal(boxed.cut_out(), IMAGE[20:80, 30:100])
    (unclassified,) = FieldDiagnoser(StubDetector(BOX), ChanVeseSegmenter(), None).predict(IMAGE)
    assert unclassified.name is None and compute_mask_iou(unclassified.mask, LEAF) > 0.97
    assert FieldDiagnoser(None, FullImageSegmenter(), classifier).predict(IMAGE)[0].mask.all()


def test_missing_leaf_is_reported(plain_root):
    model = FieldDiagnoser(
        StubDetector(), ChanVeseSegmenter(), CompactClassifier(["healthy", "spotted"])
    )
    (result,) = model.predict(IMAGE)
    assert (result.leaf_found, result.name, result.box, result.unsure) == (False, None, None, True)
    assert "no leaf" in repr(result) and result.plot().size == SIZE and not result.mask.any()
    report = evaluate(model, ImageFolderDataModule(plain_root, split=(0, 0, 1)))
    assert report.metrics["accuracy"] == 0 and report.confusion["healthy"]["(no leaf)"] == 10


@pytest.mark.parametrize("use_custom_loader", [False, True])
def test_trainer_test_counts_a_missing_leaf_as_an_error(plain_root, use_custom_loader):
    model = FieldDiagnoser(StubDetector(), None, CompactClassifier(["healthy", "spotted"]))
    data = ImageFolderDataModule(plain_root, split=(0, 0, 1))
    source = DataLoader(data.dataset("test"), 4) if use_custom_loader else data
    assert make_test_trainer().test(model, source, verbose=False)[0]["test_accuracy"] == 0


def test_trainer_calls_the_classifiers_hooks_and_detaches_them(plain_root):
    class HookCounter(CompactClassifier):
        def on_after_backward(self):
            steps.append(self.global_step)

    steps, data = [], ImageFolderDataModule(plain_root)
    trainer = make_test_trainer(max_steps=2)
    callbacks = list(trainer.callbacks)
    trainer.fit(FieldDiagnoser(None, None, HookCounter(data.class_names)), data)
    assert steps == [0, 1] and trainer.callbacks == callbacks


def test_interrupted_fit_leaves_no_hooks_for_other_models(plain_root):
    class Interruption(Callback):
        def on_train_batch_end(self, *_):
            raise RuntimeError("interrupted")

    data = ImageFolderDataModule(plain_root)
    classifier = CompactClassifier(data.class_names)
    trainer = make_test_trainer(max_steps=2, callbacks=Interruption())
    with pytest.raises(RuntimeError, match="interrupted"):
        trainer.fit(FieldDiagnoser(None, None, classifier), data)
    actual = trainer.test(classifier, data, verbose=False)
    assert actual == make_test_trainer().test(classifier, data, verbose=False)


def test_trainer_predicts_without_a_classifier(data):
    crops = data.crops()
    batches = make_test_trainer().predict(FieldDiagnoser(), crops)
    assert sum(map(len, batches)) == len(crops.samples("test"))


def test_lr_find_maps_labels_by_class_name(plain_root):
    class LabelRecorder(ClassHead):
        def update(self, features, labels):
            trained_labels.update(labels.tolist())

    trained_labels, data = set(), ImageFolderDataModule(plain_root)
    classifier = CompactClassifier(["aphid", *data.class_names], widths=[4], head=LabelRecorder)
    model, tuner = FieldDiagnoser(None, None, classifier), Tuner(make_test_trainer())
    tuner.lr_find(model, data, num_training=3, update_attr=False)
    assert trained_labels == {1, 2}
