"""After a kill or a full disk, the output is wholly the old one or the new one."""

import multiprocessing
import random
import sys
import time
from pathlib import Path

import pytest
import torch

import leafspot
from leafspot._utils.files import write_atomically

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the writers run in forked processes"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]


def make_model(version):
    model = leafspot.CompactClassifier([f"a{version}", "b"], widths=[8], hidden=5000)
    torch.nn.init.constant_(model.head.linear.bias, version)
    return model


def read_model_version(path):
    model = leafspot.load_model(path)
    assert model.class_names[0] == f"a{model.head.linear.bias[0]:.0f}"
    return model.class_names[0]


def run_forked(function):
    def run_single_threaded():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        function()

    (process := multiprocessing.get_context("fork").Process(target=run_single_threaded)).start()
    return process


@pytest.mark.parametrize("writer", ["save", "save_pretrained"])
def test_killed_writer_leaves_consistent_model(writer):
    models, generator = [make_model(0), make_model(1)], random.Random(0)
    getattr(models[0], writer)("output")

    def write_forever():
        for model in models:
            model.check_rebuildable = lambda: None  # so that most of the time is spent writing
        while True:
            for model in models:
                getattr(model, writer)("output")

    for _ in range(20):
        process = run_forked(write_forever)
        time.sleep(generator.uniform(0.02, 0.1))
        assert process.is_alive()
        process.kill()
        process.join()
        assert read_model_version("output") in ("a0", "a1")


@pytest.mark.parametrize("writer", ["save", "save_pretrained"])
def test_full_disk_leaves_previous_model(writer, capfd):
    getattr(make_model(0), writer)("output")
    initial_paths, model = set(Path().rglob("*")), make_model(1)

    def write_past_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        getattr(model, writer)("output")

    (process := run_forked(write_past_limit)).join()
    assert process.exitcode == 1 and read_model_version("output") == "a0"
    assert set(Path().rglob("*")) == initial_paths


def test_write_atomically_preserves_symlink_and_permissions():
    Path("target").write_text("old")
    Path("target").chmod(0o600)
    Path("link").symlink_to("target")
    with write_atomically("link") as temporary_path:
        temporary_path.write_text("new")
    assert Path("link").is_symlink() and Path("target").read_text() == "new"
    assert Path("target").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("corruption", ["empty", "truncated", "zeroed"])
@pytest.mark.parametrize("name", ["model.ckpt", "hub/model.safetensors", "hub/config.json"])
def test_load_model_rejects_corrupt_file(name, corruption):
    model = make_model(0)
    model.save("model.ckpt")
    model.save_pretrained("hub")
    content = Path(name).read_bytes()
    middle = len(content) // 2
    endings = {"truncated": b"", "zeroed": bytes(64) + content[middle + 64 :]}
    Path(name).write_bytes(content[:middle] + endings[corruption] if corruption in endings else b"")
    with pytest.raises(leafspot.CheckpointError, match=name.split("/")[0]):
        leafspot.load_model(name.split("/")[0])
