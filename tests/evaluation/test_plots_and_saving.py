"""Plots and tables of many classes, and interrupted saving."""

import errno
import io
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_class_directories
from matplotlib.colors import to_hex
from PIL import Image

from leafspot import ImageFolderDataModule, compare, evaluate
from leafspot._utils.display import Displayable, Table
from leafspot.evaluation import plots

LONG_NAMES = [f"Tomato___Spider_mites Two-spotted_spider_mite {index}" for index in range(9)]


@pytest.fixture(scope="module")
def nine_classes(tmp_path_factory):
    root = write_class_directories(tmp_path_factory.mktemp("nine"), **dict.fromkeys(LONG_NAMES, 1))
    return ImageFolderDataModule(root, split=(0, 0, 1))


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_long_class_names_are_not_truncated(nine_classes, request):
    report = evaluate(lambda _: LONG_NAMES[0], nine_classes)
    figures = report.figures()
    legend = figures["precision_recall"].axes[0].get_legend()
    matrix = figures["confusion"].axes[0]
    for texts in (legend.texts, matrix.get_xticklabels(), matrix.get_yticklabels()):
        assert [text.get_text() for text in texts] == LONG_NAMES
    assert [*LONG_NAMES[8].split(), *LONG_NAMES[0].split(), "1"] in [
        line.split() for line in repr(report).splitlines()
    ]
    request.getfixturevalue("no_figures")
    report.save("out")
    assert list(pd.read_csv("out/confusion.csv", index_col=0)) == LONG_NAMES


@pytest.mark.parametrize("class_count", [7, 9, 38, 150])
def test_class_colours_are_unique_and_consistent(class_count):
    names, labels = list(map(str, range(class_count))), np.arange(class_count)
    curves = dict.fromkeys(names, (np.ones(1), np.ones(1)))
    figures = [
        plots.make_figure(partial(plots.plot_precision_recall, curves)),
        plots.make_figure(partial(plots.plot_embeddings, np.eye(class_count), labels, names)),
    ]
    first, second = ([to_hex(line.get_color()) for line in f.axes[0].lines] for f in figures)
    assert first == second and len(set(first)) == class_count


def test_confusion_plot_of_150_classes_has_bounded_size(monkeypatch):
    """Memory is proportional to the number of pixels and of artists."""
    names = list(map(str, range(150)))
    counts = {name: dict.fromkeys(names, 1) for name in names}
    figure = plots.make_figure(partial(plots.plot_confusion, counts))
    assert plots._MAX_PIXELS <= 16e6
    monkeypatch.setattr(plots, "_MAX_PIXELS", 1e6)
    width, height = Image.open(io.BytesIO(plots.render_figure(figure, "png"))).size
    assert width * height < 1.25e6 and len(figure.axes[0].get_children()) < 100


def test_wide_table_is_not_truncated():
    class WideTable(Displayable):
        def iter_tables(self):
            yield Table("Folds", ["fold"] * 40, [[0.125] * 40])

    assert repr(WideTable()).split().count("0.125") == 40


@pytest.mark.parametrize("kind", ["report", "comparison"])
@pytest.mark.usefixtures("no_figures")
def test_write_error_preserves_previous_files(nine_classes, monkeypatch, kind):
    old, new = (evaluate(lambda _, name=name: name, nine_classes) for name in LONG_NAMES[:2])
    if kind == "comparison":
        old, new = compare([old, old]), compare({"first": old, "second": new})
    old.save("out")
    expected = read_files("out")

    def write_partially(path, *_, **__):
        path.write_bytes(b"x")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", write_partially)
        with pytest.raises(OSError, match="No space"):
            new.save("out")
    assert read_files("out") == expected
    new.save("out")
    assert read_files("out") != expected


def test_history_plot_accepts_epochs_without_validation():
    history = [{"train_loss": 2.0, "val_map_50": 0.5}, {"train_loss": 1.0}]
    loss_axes, map_axes = plots.make_figure(partial(plots.plot_history, history)).axes
    np.testing.assert_equal(loss_axes.lines[0].get_ydata(), [2, 1])
    np.testing.assert_equal(map_axes.lines[0].get_ydata(), [0.5, np.nan])
