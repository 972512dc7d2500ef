import subprocess
import sys
import zipfile
from pathlib import Path

import leafspot

SOURCE = Path(leafspot.__file__).parent


def test_importing_and_augmenting_open_no_connection(dataset_root, monkeypatch):
    script = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(3))
import leafspot
leafspot.VOCDataModule(sys.argv[1]).plot()
"""
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE")
    assert subprocess.check_output([sys.executable, "-c", script, dataset_root]) == b""


def test_wheel_is_complete_and_passes_twine(tmp_path):
    root = Path(__file__).parent.parent
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, root], check=True
    )
    subprocess.run(
        [sys.executable, "-m", "twine", "check", "--strict", *tmp_path.iterdir()], check=True
    )
    sources = {
        p.relative_to(SOURCE.parent).as_posix() for p in SOURCE.rglob("*.*") if p.suffix != ".pyc"
    }
    assert sources <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())


def test_every_public_name_imports():
    assert all(getattr(leafspot, name) for name in leafspot.__all__) and len(leafspot.__all__) > 40


def test_a_missing_extra_names_its_pip_command():
    script = "import sys; sys.modules['onnxruntime'] = None; from leafspot import load_onnx"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'onnxruntime: pip install "leafspot[onnx]"' in process.stderr
