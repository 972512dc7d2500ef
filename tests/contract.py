"""The contract suites. tests/models/test_contract.py has a subclass for each model."""

import copy
import json
import shutil
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from custom_head import TemperatureHead
from fresh_process import load_in_fresh_process
from helpers import QUIET, SEED, make_test_trainer, write_file
from lightning import Callback, LightningDataModule, LightningModule
from PIL import Image
from torch.utils.data import DataLoader

import leafspot
from leafspot import CheckpointError, DataWarning, LeafspotError, VOCDataModule

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


class Run(NamedTuple):
    model: LightningModule
    data: LightningDataModule
    checkpoint_directory: Path


class ModelContract:
    """Fit, save, reload in a fresh process, predict, custom head and export."""

    model_class: ClassVar[type]
    arguments: ClassVar[dict] = {}
    predict_options: ClassVar[dict] = {}
    trained_stage_name = ""  # of the submodule that `fit` trains; None without weights
    has_head = True

    def make_model(self, class_names, **arguments):
        return self.model_class(class_names, **self.arguments | arguments)

    def convert_data(self, data):
        return data

    def get_fit_target(self, model):
        return model

    def predict_table(self, model, source, **options):
        options = {"precision": "32-true"} | self.predict_options | options
        return leafspot.to_table(model.predict(source, **options)).drop(columns="path")

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, dataset_root, tmp_path_factory):
        self, directory = cls(), tmp_path_factory.mktemp("run")
        torch.manual_seed(SEED)
        data = self.convert_data(VOCDataModule(dataset_root))
        head = partial(TemperatureHead, temperature=np.float32(4))
        model = self.make_model(
            np.array(data.class_names), **{"head": head} if cls.has_head else {}
        )
        if target := self.get_fit_target(model):
            trainer = leafspot.make_trainer(max_epochs=2, default_root_dir=directory, **QUIET)
            trainer.fit(target, data)
            assert len(target.history) == 2 and target.fit_fingerprints.keys() == {"train", "val"}
            directory = Path(trainer.checkpoint_callback.best_model_path).parent
        return Run(model, data, directory)

    @pytest.fixture
    def photos(self, dataset_root):
        return sorted(dataset_root.rglob("*.jpg"))[1:3]

    def test_has_single_inheritance_and_at_most_four_ancestors(self):
        classes = [c for c in self.model_class.__mro__ if c.__module__.startswith("leafspot")]
        assert len(classes) - 1 <= 4
        assert all(sum(base in classes for base in cls.__bases__) <= 1 for cls in classes)

    def test_reloads_offline_in_a_fresh_process(self, run, photos):
        run.model.save("model.ckpt")
        run.model.save_pretrained("hub")
        paths = [Path("model.ckpt").absolute(), Path("hub").absolute()]
        if self.get_fit_target(run.model) is run.model:
            paths += run.checkpoint_directory.glob("best.ckpt")
        options = {"precision": "32-true"} | self.predict_options
        expected = self.predict_table(run.model, photos)
        for config, table in load_in_fresh_process(paths, photos, options):
            assert config == json.loads(json.dumps(config)) == run.model.get_config()
            assert_same_predictions(table, expected, tolerance=1e-4)

    def test_predict_accepts_each_source_type(self, run, photos, tmp_path):
        model, image = run.model, Image.open(photos[0]).convert("RGB")
        image.save(path := tmp_path / "a.png")
        tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        expected = self.predict_table(model, path)
        for source in (str(path), tmp_path, image, np.array(image), tensor, tensor / 255, [path]):
            pd.testing.assert_frame_equal(self.predict_table(model, source), expected)
        results = model.predict([path, image])
        assert [result.path for result in results] == [path, None]
        assert [result.plot().size for result in results] == [image.size] * 2
        assert model.predict([]) == []

    def test_predict_preserves_modes_and_state(self, run, photos):
        model = copy.deepcopy(run.model).train()
        list(model.modules())[-1].eval()
        modes, state = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
        model.predict(photos)
        assert [module.training for module in model.modules()] == modes
        assert_equal(model.state_dict(), state)

    def test_predict_reports_unreadable_photos_and_keeps_other_results(self, run, photos, tmp_path):
        truncated = write_file(tmp_path / "truncated.jpg", b"\xff\xd8")
        source = [photos[0], truncated, tmp_path / "missing.jpg", photos[1]]
        with pytest.raises(leafspot.PredictionError, match=r"(?s)truncated.*missing") as error:
            run.model.predict(source)
        assert [result.path for result in error.value.results] == photos
        with pytest.warns(DataWarning, match=r"truncated\.jpg"):
            assert len(run.model.predict(source, on_error="skip")) == 2

    def test_trainer_predict_takes_paths_and_data_modules(self, run, photos):
        loader = DataLoader(list(map(str, photos)), batch_size=2)
        (results,) = make_test_trainer().predict(run.model, loader)
        assert [result.path for result in results] == photos
        batches = make_test_trainer().predict(run.model, run.data)
        assert sum(map(len, batches)) == len(run.data.samples("test"))

    def test_custom_head_is_trained_and_saved(self, run):
        if not self.has_head:
            with pytest.raises((TypeError, LeafspotError), match="head"):
                self.make_model(run.data.class_names, head=TemperatureHead)
            return
        run.model.save("model.ckpt")
        head = leafspot.load_model("model.ckpt").get_submodule(self.trained_stage_name).head
        assert type(head) is TemperatureHead and head.temperature == 4 and head.centers.any()

    def test_export_predicts_the_same(self, run, photos):
        exported = self.export_model(copy.deepcopy(run.model))
        expected = self.predict_table(run.model, photos)
        assert_same_predictions(self.predict_table(exported, photos), expected, tolerance=0.02)
        assert exported.task == run.model.task
        assert exported.fit_fingerprints.keys() == run.model.fit_fingerprints.keys()

    def export_model(self, model):
        return leafspot.load_onnx(leafspot.export_onnx(model, "model.onnx"))


class PipelineContract(ModelContract):
    """A model without a graph of its own is not exported, but takes exported stages."""

    def export_model(self, model):
        with pytest.raises(LeafspotError, match="cannot be exported"):
            leafspot.export_onnx(model, "model.onnx")
        if name := self.trained_stage_name:
            stage = super().export_model(getattr(model, name))
            delattr(model, name)
            setattr(model, name, stage)
        return model


class HeadContract(ModelContract):
    """For a model that trains a backbone and a head on named classes."""

    def test_validate_changes_no_state(self, run):
        before = copy.deepcopy((run.model.state_dict(), run.model.get_config()))
        (metrics,) = make_test_trainer().validate(run.model, run.data, verbose=False)
        assert 0 <= metrics["val_score"] <= 1
        assert_equal(run.model.state_dict(), before[0])
        assert run.model.get_config() == before[1]

    def test_trainer_test_agrees_with_evaluate(self, run):
        (logged,) = make_test_trainer().test(run.model, run.data, verbose=False)
        expected = leafspot.evaluate(run.model, run.data, precision="32-true").raw_metrics
        name = "map_50" if "map_50" in expected else "accuracy"
        assert logged[f"test_{name}"] == pytest.approx(expected[name], abs=1e-3)

    def test_resume_continues_weights_and_optimiser(self, run):
        path = run.checkpoint_directory / "last.ckpt"
        saved, model = torch.load(path), self.make_model(run.data.class_names, head=TemperatureHead)

        class StateRecorder(Callback):
            def on_train_start(self, trainer, model):
                self.state = copy.deepcopy(model.state_dict())

        trainer = make_test_trainer(max_epochs=3, callbacks=(recorder := StateRecorder()))
        trainer.fit(model, run.data, ckpt_path=path)
        assert_equal(recorder.state, saved["state_dict"])
        assert trainer.global_step == saved["global_step"] * 3 // 2
        assert trainer.optimizers[0].state[model.head.linear.weight]["step"] == trainer.global_step
        assert not torch.equal(model.head.centers, recorder.state[f"{model.head_path}.centers"])

    def test_with_classes_keeps_the_weights_of_shared_classes(self, run):
        model, class_names = run.model, ["aphid", "rust", "blight"]
        extended = model.with_classes(class_names)
        features = torch.randn(5, model.head.in_features)
        torch.testing.assert_close(extended.head(features)[:, [2, 1]], model.head(features))
        assert_equal(extended.head.centers[[2, 1]], model.head.centers)
        assert_equal(extended.backbone.state_dict(), model.backbone.state_dict())
        (trainer := make_test_trainer(max_steps=2)).fit(extended, run.data)
        trainer.save_checkpoint("extended.ckpt")
        assert type(model).load_from_checkpoint("extended.ckpt").class_names == class_names
        assert model.class_names == ["blight", "rust"]

    def test_labels_are_mapped_by_class_name(self, run, dataset_root):
        reordered = self.convert_data(VOCDataModule(dataset_root, class_names=["RUST", "blight"]))
        expected, actual = (
            make_test_trainer().validate(run.model, data, verbose=False)
            for data in (run.data, reordered)
        )
        assert actual == expected
        with pytest.raises(LeafspotError, match=r"lacks: \['blight'\]"):
            make_test_trainer(max_steps=1).fit(self.make_model(["rust"]), run.data)

    def test_training_photos_are_excluded_from_test_metrics(self, run, dataset_root, tmp_path):
        root, expected = shutil.copytree(dataset_root, tmp_path / "a"), run.data.samples("test")
        all_test = self.convert_data(VOCDataModule(root, split=(0, 0, 1)))
        with pytest.warns(DataWarning, match="left out|exclud"):
            assert leafspot.evaluate(run.model, all_test).metrics["samples"] == len(expected)
        with pytest.warns(DataWarning, match="left out|exclud"):
            (trainer := make_test_trainer()).test(run.model, all_test, verbose=False)
        assert len(trainer.test_dataloaders.dataset) == len(expected)

    def test_head_penalty_changes_the_embedding(self, run):
        def fit_embedding(weight):
            torch.manual_seed(0)
            head = partial(leafspot.CenterLossHead, weight=weight)
            model = self.make_model(run.data.class_names, head=head)
            trainer = make_test_trainer(max_steps=2, limit_val_batches=0, gradient_clip_val=0)
            trainer.fit(model, self.convert_data(VOCDataModule(run.data.root)))
            parameters = model.named_parameters()
            return torch.cat(
                [p.flatten() for n, p in parameters if "embed" in n or "box_head" in n]
            )

        expected = fit_embedding(0)
        assert torch.equal(fit_embedding(0), expected)
        assert not torch.equal(fit_embedding(1), expected)

    def test_single_class_trains_in_mixed_precision(self, dataset_root, photos):
        data = self.convert_data(VOCDataModule(dataset_root, rename={"blight": "rust"}))
        model = self.make_model(data.class_names, head=leafspot.CenterLossHead)
        trainer = make_test_trainer(
            max_steps=1, precision="bf16-mixed", gradient_clip_val=1, num_sanity_val_steps=0
        )
        trainer.fit(model, data)
        assert trainer.callback_metrics["train_loss"].isfinite()
        assert model.head.centers.dtype == torch.float32
        table = self.predict_table(model, photos, precision="bf16-mixed")
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)

    def test_unknown_head_and_newer_format_are_rejected(self, run):
        checkpoint = torch.load(run.checkpoint_directory / "best.ckpt")
        checkpoint["leafspot"]["head"]["class"] = "os:system"
        torch.save(checkpoint, "edited.ckpt")
        with pytest.raises(CheckpointError, match="head=system"):
            self.model_class.load_from_checkpoint("edited.ckpt")
        loaded = self.model_class.load_from_checkpoint("edited.ckpt", head=TemperatureHead)
        assert loaded.head.temperature == 2
        with pytest.raises(CheckpointError, match="newer"):
            self.model_class.from_config(run.model.get_config() | {"format": 99})


def assert_same_predictions(actual, expected, tolerance):
    """Rounding may reorder boxes of nearly equal score, so each row may match any other."""
    columns = expected.select_dtypes("number").columns
    actual, expected = (table[columns].fillna(-1).to_numpy(float) for table in (actual, expected))
    is_close = np.isclose(actual[:, None], expected, tolerance, tolerance).all(2)
    assert min(is_close.any(0).mean(), is_close.any(1).mean()) >= 0.9
