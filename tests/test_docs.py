"""The code in the docs runs on synthetic leaves with one-step training, and the site builds."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    GREEN,
    PAPER,
    QUIET,
    make_ellipse_mask,
    make_synthetic_image,
    write_class_directories,
    write_file,
)
from PIL import Image

import leafspot
from leafspot import make_trainer
from leafspot.evaluation import cross_validation
from leafspot.recipes import base

ROOT = Path(__file__).parent.parent
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text("utf-8")
]


def write_example_files(dataset_root):
    shutil.copytree(dataset_root, "tea")
    write_class_directories(Path("maize"), rust=5, blight=5)
    write_class_directories(Path(), new_photos=2, masked=0)
    write_file(Path("plan.csv"), "photo,plot,date\n0.jpg,a,2027-03-04\n1.jpg,a,2027-03-11\n")
    write_class_directories(Path("plain"), blight=0, rust=0)
    for index in range(6):
        leaf_mask = make_ellipse_mask((96, 96), (5 + 6 * index, 10, 90, 85 - 7 * index))
        image = Image.fromarray(make_synthetic_image((96, 96), PAPER, (leaf_mask, GREEN)))
        for path in (
            f"plain/{('blight', 'rust')[index % 2]}/{index}.jpg",
            "leaf.jpg",
            "masked/a.jpg",
        ):
            image.save(path)
    Image.fromarray(leaf_mask).save("masked/a_mask.png")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page, dataset_root, monkeypatch):
    def make_one_step_trainer(**arguments):
        return make_trainer(**arguments | QUIET | {"max_steps": 1, "limit_val_batches": 1})

    for module in (leafspot, cross_validation, base):
        monkeypatch.setattr(module, "make_trainer", make_one_step_trainer)
    write_example_files(dataset_root)
    data = leafspot.VOCDataModule("tea")
    model, trainer = leafspot.ImprovedFasterRCNN(data.class_names), make_one_step_trainer()
    trainer.fit(model, data)
    namespace = {"leafspot": leafspot, "torch": torch, "functools": functools}
    namespace |= {"data": data, "model": model, "trainer": trainer}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    assert namespace["model"].class_names[:2] == namespace["data"].class_names


def test_site_builds_without_warnings(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )
    html = (tmp_path / "api/index.html").read_text("utf-8")
    assert 'id="leafspot.ImprovedFasterRCNN.with_classes"' in html
