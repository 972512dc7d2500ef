"""Each model trains on a GPU in 16 bits, and its predictions there match those on a CPU."""

import copy
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
import torch
from helpers import QUIET, TINY
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

import leafspot
from leafspot import ChanVeseSegmenter, FieldDiagnoser, ImprovedFasterRCNN, TransferClassifier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

ON_GPU = QUIET | {"accelerator": "cuda"}
DETECTORS = {
    "softmax": partial(ImprovedFasterRCNN, **TINY),
    "rank-sort": partial(ImprovedFasterRCNN, **TINY, loss="rank_sort"),
    "centres": partial(ImprovedFasterRCNN, **TINY, head=leafspot.CenterLossHead, roi_pooling="max"),
    "locator": lambda _: leafspot.LeafLocator(**TINY),
}
CLASSIFIERS = {
    "frozen": partial(TransferClassifier, **TINY, image_size=64),
    "gradual": partial(TransferClassifier, **TINY, image_size=64, mode="gradual"),
    "compact": partial(leafspot.CompactClassifier, head=leafspot.CenterLossHead),
    "field": lambda names: FieldDiagnoser(
        leafspot.LeafLocator(**TINY, score_threshold=0),
        ChanVeseSegmenter(),
        leafspot.CompactClassifier(names),
    ),
}


@pytest.fixture(autouse=True)
def disabled_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def fit_on_gpu(kind, data, **arguments):
    data = data if kind in DETECTORS else data.photo_labels()
    model = (DETECTORS | CLASSIFIERS)[kind](data.class_names)
    leafspot.make_trainer(**ON_GPU | {"max_epochs": 3} | arguments).fit(model, data)
    return model, data


def predict_on_cpu_and_gpu(model, source, **options):
    return [model.to(d).predict(source, precision="32-true", **options) for d in ("cpu", "cuda")]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("kind", DETECTORS | CLASSIFIERS)
def test_training_in_16_bits(data, kind, precision):
    model, data = fit_on_gpu(kind, data, precision=precision)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    losses = [row["train_loss"] for row in model.history]
    assert torch.tensor(losses).isfinite().tolist() == [True] * 3
    report = leafspot.evaluate(model.cuda(), data)
    report.save("report")
    assert report.metrics["samples"] == len(data.samples("test"))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_detector_training_converges(data, precision):
    model, _ = fit_on_gpu("softmax", data, precision=precision, max_epochs=40)
    assert leafspot.evaluate(model.cuda(), data, "train").raw_metrics["map_50"] > 0.5


@pytest.mark.parametrize("window", [96, 64])
@pytest.mark.parametrize("kind", DETECTORS)
def test_boxes_match_the_cpu_results(data, kind, window):
    model, _ = fit_on_gpu(kind, data, max_epochs=10)
    model.framing = leafspot.Framing(96, window)
    path = data.samples()[0].path
    ((cpu_result,), (gpu_result,)) = predict_on_cpu_and_gpu(model, path, score_threshold=0)
    assert len(cpu_result.boxes) and gpu_result.boxes.is_cpu
    torch.testing.assert_close(gpu_result.scores[:3], cpu_result.scores[:3], atol=1e-3, rtol=0)
    torch.testing.assert_close(gpu_result.boxes[:3], cpu_result.boxes[:3], atol=0.1, rtol=0)


@pytest.mark.parametrize("kind", ["frozen", "gradual", "compact"])
def test_diagnoses_and_heatmaps_match_the_cpu_results(data, kind):
    model, _ = fit_on_gpu(kind, data)
    path, name = data.samples()[0].path, model.class_names[0]
    ((cpu_result,), (gpu_result,)) = predict_on_cpu_and_gpu(model, path)
    assert gpu_result.probabilities == pytest.approx(cpu_result.probabilities, abs=1e-3)
    heatmaps = [model.to(device).compute_heatmap(path, name) for device in ("cpu", "cuda")]
    torch.testing.assert_close(*heatmaps, atol=0.01, rtol=0)


@pytest.mark.parametrize("method", ["field", "grey"])
def test_masks_match_the_cpu_results(data, method):
    model, path = ChanVeseSegmenter(method), data.samples()[0].path
    assert (model.segment(path) != model.cuda().segment(path)).float().mean() < 0.01


def test_severities_match_the_cpu_results(data):
    model = leafspot.SeverityEstimator(fit_on_gpu("softmax", data, max_epochs=20)[0])
    ((cpu_result,), (gpu_result,)) = predict_on_cpu_and_gpu(model, data.samples()[0].path)
    assert gpu_result.leaf_area == pytest.approx(cpu_result.leaf_area, rel=0.02)
    assert gpu_result.percent == pytest.approx(cpu_result.percent, rel=0.05)


@pytest.mark.parametrize("kind", ["softmax", "compact", "field"])
def test_gpu_checkpoints_load_on_the_cpu(data, kind):
    model, _ = fit_on_gpu(kind, data)
    weights = copy.deepcopy(model.state_dict())
    model.cuda().save("model.ckpt")
    model.save_pretrained("hub")
    for path in ("model.ckpt", "hub", "lightning_logs/version_0"):
        torch.testing.assert_close(leafspot.load_model(path).state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["softmax", "compact", "field"])
def test_resuming_testing_and_predicting(data, kind):
    model, data = fit_on_gpu(kind, data)
    trainer = leafspot.make_trainer(**ON_GPU, max_epochs=4)
    trainer.fit(model, data, ckpt_path="lightning_logs/version_0/checkpoints/last.ckpt")
    assert len(model.history) == 4
    assert trainer.test(model, data, verbose=False)[0]
    paths = [str(sample.path) for sample in data.samples("test")]
    (results,) = trainer.predict(model, DataLoader(paths, batch_size=len(paths)))
    assert [str(result.path) for result in results] == paths
    leafspot.predict_to_csv(model.cuda(), paths, "predictions.csv", pictures="pictures")
    assert pd.read_csv("predictions.csv").iloc[:, 0].nunique() == len(paths)


def test_predicting_uses_the_device_that_fit_would(data):
    (model, _), path = fit_on_gpu("softmax", data), data.samples()[0].path
    loaded = leafspot.load_model("lightning_logs/version_0")
    cpu_model = leafspot.load_model("lightning_logs/version_0", map_location="cpu")
    stage = leafspot.load_model("lightning_logs/version_0")
    for predictor in (model, loaded, cpu_model, leafspot.SeverityEstimator(stage)):
        predictor.predict(path)
    device_types = [m.device.type for m in (model, loaded, cpu_model, stage)]
    assert device_types == ["cuda", "cuda", "cpu", "cuda"]
    model.cpu().predict(path)
    assert model.device.type == "cpu"


def test_cuda_does_not_start_before_a_notebook_forks(dataset_root):
    script = """
import sys, torch, leafspot
data = leafspot.VOCDataModule(sys.argv[1])
model = leafspot.ImprovedFasterRCNN(data.class_names, backbone="test_resnet", pretrained=False)
model.save("model.ckpt")
model = leafspot.load_model("model.ckpt")
trainer = leafspot.make_trainer(max_steps=2, strategy="ddp_notebook", sync_batchnorm=True)
assert not torch.cuda.is_initialized()
trainer.fit(model, data)
assert model.framing == data.framing and model.fit_fingerprints
"""
    subprocess.run([sys.executable, "-c", script, dataset_root], check=True)


def test_a_gpu_gets_loading_workers(data):
    trainer = leafspot.make_trainer(**ON_GPU, max_steps=1)
    trainer.fit(DETECTORS["softmax"](data.class_names), data)
    assert trainer.train_dataloader.num_workers > 0


def fit_and_count_replays(model, data, monkeypatch, **arguments):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        torch.manual_seed(0)
        leafspot.make_trainer(**ON_GPU | {"max_steps": 12} | arguments).fit(model, data)
    return len(replays)


@pytest.mark.parametrize("kind", DETECTORS)
def test_cuda_graphs_give_the_eager_gradients_and_statistics(data, kind, monkeypatch):
    """A hook forces eager steps. Without updates and sampling, both see the same steps."""
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    captured = DETECTORS[kind](data.class_names)
    captured.learning_rate = 0
    eager = copy.deepcopy(captured)
    eager.neck.register_forward_hook(lambda *_: None)
    batches, results = [next(iter(data.train_dataloader())) for _ in range(3)] * 8, []
    for model, is_captured in ((captured, True), (eager, False)):
        gradients = []
        callback = LambdaCallback(
            on_before_optimizer_step=lambda _, module, __, gradients=gradients: gradients.append(
                torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])
            )
        )
        settings = {"precision": "32-true", "accumulate_grad_batches": 2, "callbacks": callback}
        replay_count = fit_and_count_replays(
            model, DataLoader(batches, None), monkeypatch, **settings
        )
        assert bool(replay_count) == is_captured
        results.append(torch.stack(gradients))
    assert ((results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1)).max() < 0.01
    torch.testing.assert_close(
        dict(captured.named_buffers()), dict(eager.named_buffers()), atol=1e-3, rtol=1e-3
    )


def test_cuda_graphs_follow_a_setting_that_a_callback_changes(data, monkeypatch):
    penalties = []

    def record_penalty(trainer, model, *_):
        penalties.append(float(trainer.callback_metrics["train_penalty"]))
        model.head.weight = float(trainer.global_step < 8)

    model, batches = DETECTORS["centres"](data.class_names), [next(iter(data.train_dataloader()))]
    callback = LambdaCallback(on_train_batch_end=record_penalty)
    assert fit_and_count_replays(
        model, DataLoader(batches * 12, None), monkeypatch, callbacks=callback
    )
    assert [penalty > 0 for penalty in penalties] == [True] * 8 + [False] * 4


def test_a_batch_of_photos_matches_single_photos(data):
    model, paths = fit_on_gpu("softmax", data, max_epochs=10)[0], [s.path for s in data.samples()]
    predict = partial(model.cuda().predict, precision="32-true", score_threshold=0)
    for path, actual in zip(paths, predict(paths), strict=True):
        torch.testing.assert_close(
            actual.scores[:5], predict(path)[0].scores[:5], atol=1e-3, rtol=0
        )
