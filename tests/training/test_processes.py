"""Distributed training, spawned workers, and recovery from SIGKILL."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import QUIET

import leafspot

DDP_SCRIPT = """
import json, sys, torch
from torch.utils.data import DataLoader
from lightning import seed_everything
import leafspot as L

seed_everything(0)
data = L.VOCDataModule(sys.argv[1])
TINY = {"backbone": "mobilenetv3_small_050", "pretrained": False, "head": L.CenterLossHead}
DDP = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
outputs = {}

def record_outputs(name, model, trainer, data):
    weights = torch.cat([p.flatten() for p in model.parameters()]).double().sum().item()
    (metrics,) = trainer.test(model, data, verbose=False)
    paths = [str(r.path) for batch in trainer.predict(model, data) for r in batch]
    stage = getattr(model, "classifier", model)
    state = {k: v for k, v in stage.get_fitted_state().items() if k != "class_counts"}
    outputs[name] = [stage.head.centers.tolist(), weights, state, metrics, paths]
    if trainer.is_global_zero:
        model.save(f"{name}.ckpt")
        single = L.make_trainer(**DDP | {"devices": 1, "strategy": "auto"})  # beside the others
        outputs[name] += single.test(L.load_model(f"{name}.ckpt"), data, verbose=False)

model = L.ImprovedFasterRCNN(data.class_names, **TINY, width=16)
trainer = L.make_trainer(max_epochs=2, **DDP)
trainer.fit(model, data)
record_outputs("detector", model, trainer, data)

class_data = data.photo_labels()
classifier = L.TransferClassifier(class_data.class_names, **TINY, image_size=48, mode="gradual")
locator = L.LeafLocator(backbone=TINY["backbone"], pretrained=False, score_threshold=0)
locator.framing = L.Framing(64, 64)
model, trainer = L.FieldDiagnoser(locator, None, classifier), L.make_trainer(max_epochs=2, **DDP)
trainer.fit(model, class_data)
record_outputs("field", model, trainer, class_data)

for loss in ("softmax", "rank_sort"):  # the second process sees only healthy leaves
    count = 1 - trainer.global_rank
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]] * count), "labels": torch.zeros(count)}
    loader = DataLoader([([torch.rand(3, 64, 64)], [target])] * 3, batch_size=None)
    model = L.ImprovedFasterRCNN(["a"], **TINY, loss=loss, pyramid=loss != "softmax")
    L.make_trainer(max_time={"seconds": 1}, use_distributed_sampler=False, **DDP).fit(model, loader)
    outputs[loss] = model.head.centers.tolist()
json.dump(outputs, open(f"rank{trainer.global_rank}.json", "w"))
"""

UNGUARDED_SCRIPT = """
import multiprocessing, os, sys
import albumentations, leafspot as L

class WritesProcessId(albumentations.ImageOnlyTransform):
    def apply(self, image, **_):
        return image * 0 + (255 if os.getpid() != MAIN_PROCESS_ID else 0)

MAIN_PROCESS_ID = os.getpid()
multiprocessing.set_start_method("spawn")
data = L.VOCDataModule(sys.argv[1], num_workers=1, augment=[WritesProcessId(p=1)])
loader = data.train_dataloader()
print(min(float(images[0].min()) for images, _ in loader), bool(loader.dataset.cache.filled.all()))
"""

SPAWN_SCRIPT = """
import functools, sys
import leafspot as L

class MyHead(L.ClassHead):
    def __init__(self, in_features, num_classes, temperature=2.0):
        super().__init__(in_features, num_classes)
        self.temperature = temperature

if __name__ == "__main__":
    data = L.VOCDataModule(sys.argv[1])
    head = functools.partial(MyHead, temperature=4.0)
    tiny = {"backbone": "test_resnet", "pretrained": False}
    model = L.ImprovedFasterRCNN(data.class_names, head=head, **tiny)
    trainer = L.make_trainer(max_steps=2, accelerator="cpu", devices=2, strategy="ddp_spawn")
    trainer.fit(model, data)
    saved = L.load_model(trainer.checkpoint_callback.best_model_path)
    is_equal = saved.get_fitted_state() == model.get_fitted_state()
    print(saved.head.temperature, is_equal, len(model.history))
"""

LONG_RUN_SCRIPT = """
import sys, leafspot as L
data = L.VOCDataModule(sys.argv[1]).photo_labels()
model = L.CompactClassifier(data.class_names, hidden=20_000)
L.make_trainer(max_epochs=10_000, accelerator="cpu").fit(model, data)
"""


def make_command(script, *arguments):
    Path("script.py").write_text(script)
    return [sys.executable, "script.py", *arguments]


def test_two_processes_agree_and_score_each_photo_once(data):
    subprocess.run(make_command(DDP_SCRIPT, data.root), check=True, timeout=400)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    for name, source in {"detector": data, "field": data.photo_labels()}.items():
        assert first[name][:4] == second[name][:4] and torch.tensor(first[name][0]).any()
        paths = [str(sample.path) for sample in source.samples("test")]
        assert len(paths) % 2 and sorted(first[name][4] + second[name][4]) == paths
        assert first[name][3] == pytest.approx(first[name][5], abs=0.02)
    for loss in ("softmax", "rank_sort"):
        assert first[loss] == second[loss] and torch.tensor(first[loss]).any()


def test_spawned_workers_need_no_main_guard_and_share_the_cache(dataset_root):
    output = subprocess.check_output(make_command(UNGUARDED_SCRIPT, dataset_root), timeout=400)
    assert output.split() == [b"1.0", b"True"]


def test_ddp_spawn_returns_the_fitted_state(dataset_root):
    output = subprocess.check_output(make_command(SPAWN_SCRIPT, dataset_root), timeout=400)
    assert output.split()[-3:] == [b"4.0", b"True", b"1"]


def test_a_run_killed_while_saving_resumes(data):
    directory = Path("lightning_logs/version_0/checkpoints")
    command = make_command(LONG_RUN_SCRIPT, data.root)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not ((directory / "last.ckpt").exists() and list(directory.glob(".*/last.ckpt"))):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    model = leafspot.load_model(directory / "best.ckpt")
    epoch = torch.load(directory / "last.ckpt")["epoch"]
    trainer = leafspot.make_trainer(max_epochs=epoch + 2, **QUIET)
    trainer.fit(model, data.photo_labels(), ckpt_path=directory / "last.ckpt")
    assert trainer.global_step == 2 * (epoch + 2)
