"""Lightning's tools, and the Hugging Face Hub's layout."""

import json
import runpy
import sys
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import torch
from helpers import QUIET, TINY, make_test_trainer, write_class_directories
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import leafspot
from leafspot import ChanVeseSegmenter, CompactClassifier, ImprovedFasterRCNN, make_trainer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["detector", "classifier"])
def model_and_data(request, data):
    if request.param == "detector":
        return ImprovedFasterRCNN(data.class_names, **TINY, width=16, hidden=16), data
    return leafspot.TransferClassifier(data.class_names, **TINY, image_size=48), data.crops()


@pytest.mark.parametrize("kind", ["detector", "classifier"])
def test_lightning_cli_with_a_yaml_file(dataset_root, tmp_path, monkeypatch, kind):
    arguments = ["--data.root", str(dataset_root), "--model.backbone", "test_resnet"]
    config = (EXAMPLES / "detector.yaml").read_text()
    if kind == "classifier":
        arguments[1] = str(write_class_directories(tmp_path, a=6, b=6))
        config = config.replace("VOCData", "ImageFolderData")
        config = config.replace("ImprovedFasterRCNN", "TransferClassifier")
    Path("config.yaml").write_text(config.replace("0.02", "0.03"))
    arguments += ["--model.pretrained=false", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", ["cli.py", "fit", "--config", "config.yaml", *arguments])
    runpy.run_path(str(EXAMPLES / "cli.py"), run_name="__main__")
    model = leafspot.load_model(next(Path().rglob("best.ckpt")))
    assert model.head.weight == 0.03 and model.class_names in (["blight", "rust"], ["a", "b"])
    first_run = leafspot.load_model(next(Path().rglob("last.ckpt"))).history
    sys.argv += ["--ckpt_path", str(next(Path().rglob("last.ckpt"))), "--trainer.max_epochs", "2"]
    runpy.run_path(str(EXAMPLES / "cli.py"), run_name="__main__")
    assert leafspot.load_model("lightning_logs/version_1").history[:-1] == first_run


def test_logger_receives_hyperparameters_and_metrics(model_and_data):
    logger = TensorBoardLogger(".")
    make_trainer(max_epochs=1, logger=logger, **QUIET).fit(*model_and_data)
    scalar_names = EventAccumulator(logger.log_dir).Reload().Tags()["scalars"]
    assert {"train_loss", "val_score"} <= set(scalar_names)
    assert "mobilenetv3_small_050" in Path(logger.log_dir, "hparams.yaml").read_text()


def test_early_stopping(model_and_data):
    early_stopping = EarlyStopping("val_score", min_delta=1, patience=1, mode="max")
    make_trainer(callbacks=early_stopping, **QUIET).fit(*model_and_data)
    assert len(model_and_data[0].history) == 2


def test_lr_find_sets_the_learning_rate_and_restores_the_weights(model_and_data):
    model, data = model_and_data
    trainer, before = make_trainer(max_steps=2, **QUIET), model.head.linear.weight.detach().clone()
    finder = Tuner(trainer).lr_find(
        model, data, num_training=16, early_stop_threshold=None, max_lr=0.01
    )
    assert model.learning_rate == finder.suggestion()
    assert torch.equal(model.head.linear.weight, before)
    trainer.fit(model, data)
    assert trainer.optimizers[0].param_groups[0]["initial_lr"] == model.learning_rate
    assert trainer.global_step == 2 and len(model.history) == 1


def test_accumulating_two_batches_equals_one_of_twice_the_size():
    samples = [(torch.rand(3, 64, 64), index % 2) for index in range(8)]

    def fit_weights(batch_size):
        torch.manual_seed(0)
        model = CompactClassifier(["a", "b"], batch_norm=False)
        model.backbone.normalise.eval()
        trainer = make_test_trainer(
            max_epochs=2, accumulate_grad_batches=4 // batch_size, limit_val_batches=0
        )
        trainer.fit(model, DataLoader(samples, batch_size))
        return model.head.linear.weight, model.history[-1]["train_loss"]

    torch.testing.assert_close(fit_weights(2), fit_weights(4), atol=1e-5, rtol=0)


def test_default_run_has_no_warnings_and_one_line_per_epoch(model_and_data, capsys, caplog):
    with (
        warnings.catch_warnings(record=True) as records,
        caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"),
    ):
        warnings.simplefilter("default")
        make_trainer(max_epochs=2, accelerator="cpu").fit(*model_and_data)
        leafspot.evaluate(*model_and_data).save("report")
    messages = [
        str(w.message)
        for w in records
        if not issubclass(w.category, DeprecationWarning | ResourceWarning)
    ]
    assert [message for message in messages if "GPU available" not in message] == []
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Epoch 1/2", "Epoch 2/2"]
    assert "val_" in lines[0]
    assert "Tip" not in caplog.text


def test_terminal_shows_a_progress_bar(data, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    trainer = make_trainer(max_steps=2, accelerator="cpu")
    trainer.fit(CompactClassifier(data.class_names), data.crops())
    messages = capsys.readouterr().out
    assert "━" in messages and "Epoch 1" in messages and "/-" not in messages


def test_hub_directory_restores_all_stages(data):
    detector = ImprovedFasterRCNN(
        ["rust", "锈病"], **TINY, head=leafspot.CenterLossHead, score_threshold=0.05
    )
    model, path = leafspot.SeverityEstimator(detector), data.samples()[0].path
    model.save_pretrained(directory := Path("lab/model"))
    file_names = sorted(path.name for path in directory.iterdir())
    assert file_names == ["README.md", "config.json", "model.safetensors"]
    assert load_file(directory / "model.safetensors").keys() == model.state_dict().keys()
    assert json.loads((directory / "config.json").read_bytes()) == model.get_config()
    card = huggingface_hub.ModelCard.load(directory / "README.md")
    assert card.data.library_name == "leafspot" and "锈病" in card.text
    loaded = leafspot.SeverityEstimator.from_pretrained("lab/model")
    assert loaded.predict(path)[0].lesion_sizes == model.predict(path)[0].lesion_sizes

    (directory / "README.md").write_text("Ours")
    ChanVeseSegmenter("grey").save_pretrained(directory)
    assert leafspot.load_model(directory).method == "grey"
    assert (directory / "README.md").read_text() == "Ours"


def test_a_repository_is_fetched_by_the_hubs_library(monkeypatch):
    CompactClassifier(["a", "b"]).save_pretrained("cache")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: {"lab/x": "cache"}[name]
    )
    assert CompactClassifier.from_pretrained("lab/x").class_names == ["a", "b"]
