import runpy
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from helpers import write_class_directories

import leafspot

EXAMPLES = Path(__file__).parent.parent / "examples"
SCRIPTS = [
    p for p in (*EXAMPLES.glob("*.py"), *EXAMPLES.glob("recipes/*.py")) if p.stem != "runner"
]


@pytest.fixture
def script_runner(monkeypatch):
    def run_script(script, *arguments):
        monkeypatch.syspath_prepend((EXAMPLES / script).parent)
        monkeypatch.setattr(sys, "argv", list(map(str, (script, *arguments))))
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run_script


@pytest.mark.parametrize("script", sorted(SCRIPTS), ids=lambda path: path.name)
def test_script_prints_help(script_runner, script, capsys):
    with pytest.raises(SystemExit, match="0"):
        script_runner(script, "--help")
    assert "usage:" in capsys.readouterr().out


@pytest.mark.parametrize(
    "path", sorted(EXAMPLES.glob("benchmarks/*.py")), ids=lambda path: path.name
)
def test_benchmark_imports_resolve(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert any(map(callable, runpy.run_path(str(path)).values()))


def test_training_and_prediction_scripts_write_tables(script_runner, dataset_root):
    script_runner("train.py", dataset_root, "--minutes", 0.02)
    model, photos = "lightning_logs/version_0/model.ckpt", Path("photos")
    assert Path(model).with_name("report").joinpath("report.html").exists()
    photos.mkdir()
    for path in sorted(dataset_root.rglob("*.jpg"))[:3]:
        shutil.copy(path, photos)
    # A second of training may leave no box above the fitted threshold.
    detector = leafspot.load_model(model)
    detector.photo_context = False
    scores = detector.predict(photos, score_threshold=0)[0].scores
    detector.score_threshold = 0.99 * float(scores[0])
    detector.save(model)
    script_runner("predict.py", model, photos, "lesions.csv", "--pictures", "plots")
    assert len(list(Path("plots").iterdir())) == 3
    script_runner("prelabel.py", model, photos)
    box_count = sum(len(sample.boxes) for sample in leafspot.VOCDataModule(photos).samples())
    assert box_count == pd.read_csv("lesions.csv")["name"].count()
    script_runner("measure_severity.py", model, photos, "severity.csv", "--pixels-per-mm", 2)
    assert (pd.read_csv("severity.csv")["leaf_area_mm2"] > 500).sum() == 3
    with pytest.raises(SystemExit, match="exists already"):
        script_runner("predict.py", model, photos, "lesions.csv")


def test_export_script_writes_loadable_file(script_runner):
    leafspot.CompactClassifier(["a", "b"]).save("model.ckpt")
    script_runner("export.py", "model.ckpt", "model.onnx")
    assert leafspot.load_onnx("model.onnx").class_names == ["a", "b"]


def test_recipe_script_compares_variants(script_runner, tmp_path):
    root = write_class_directories(tmp_path, a=5, b=5)
    script_runner("recipes/rice_cnn.py", root, "--small", "--compare", "--seeds", 1, "--steps", 1)
    assert pd.read_csv("recipe_output/comparison.csv")["model"].nunique() == 8


def test_notebook_runs_and_displays_images_and_tables(dataset_root):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", 4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code_cells)
    code_cells[0].source += f"\nROOT, MINUTES = {str(dataset_root)!r}, 0.05"
    nbclient.execute(notebook, timeout=300)
    outputs = [output for cell in code_cells for output in cell.outputs]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    output_types = [
        "image" if "image/png" in r else "<table" in r["text/html"] and "table" for r in results
    ]
    assert output_types == ["table", "image", "table", "image", "image", "table"]
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
