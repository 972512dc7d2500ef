"""Set-up that the tests share with the doctests in src/, and the doctests' predefined names."""

import logging
import os
import re
from pathlib import Path

import pytest
import torch
from helpers import SEED, TINY, write_class_directories

import leafspot

pytest.register_assert_rewrite("contract")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # one core for each worker
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)


@pytest.fixture(autouse=True, scope="session")
def temporary_cache_directory(tmp_path_factory):
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # shared, so that each real dataset is indexed once
        directory = directory.parent
    os.environ["LEAFSPOT_CACHE"] = str(directory / "cache")


@pytest.fixture(autouse=True)
def seed_and_working_directory(tmp_path_factory, monkeypatch):
    torch.manual_seed(SEED)
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaves")
    return leafspot.make_synthetic_leaves(directory, 30, size=96, spots=3, spot_sides=(8, 14))


@pytest.fixture
def data(dataset_root):
    return leafspot.VOCDataModule(dataset_root)


def make_tiny_model(model_class, **arguments):
    model = model_class(["blight", "rust"], **TINY, **arguments)
    model.load_state_dict(model.state_dict())  # loaded weights give no untrained warning
    return model


@pytest.fixture(autouse=True)
def doctest_globals(request, seed_and_working_directory):
    """Define the names that a doctest's source mentions, so that it pays for no others."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    get_fixture, doctest = request.getfixturevalue, request.node.dtest
    factories = {
        "root": lambda: get_fixture("dataset_root"),
        "class_root": lambda: write_class_directories(Path("classes"), blight=5, rust=5),
        "data": lambda: get_fixture("data"),
        "photos": lambda: sorted(get_fixture("dataset_root").rglob("*.jpg"))[1:3],
        "detector": lambda: make_tiny_model(leafspot.ImprovedFasterRCNN, width=16, hidden=16),
        "classifier": lambda: make_tiny_model(leafspot.TransferClassifier, image_size=48),
    }
    identifiers = re.findall(r"\w+", "".join(example.source for example in doctest.examples))
    doctest.globs |= {name: make() for name, make in factories.items() if name in identifiers}
    doctest.globs |= {"leafspot": leafspot, "torch": torch}
