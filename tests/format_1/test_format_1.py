"""Files saved by 6c30289 open whole, and predict what they did then.

`models/`, `photos/` and `expected.json` are never regenerated. The photos are synthetic.
"""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import QUIET

import leafspot

DIRECTORY = Path(__file__).parent
NAMES = sorted(path.name for path in (DIRECTORY / "models").iterdir())
EXPECTED = json.loads((DIRECTORY / "expected.json").read_bytes())


@pytest.fixture(scope="module")
def predictions():
    command = [sys.executable, DIRECTORY / "predictions.py", *NAMES]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_saved_file_predicts_as_it_did(predictions, name):
    actual, expected = predictions[name], EXPECTED[name]
    assert actual["class_names"] == expected["class_names"]
    assert actual["fingerprint_counts"] == expected["fingerprint_counts"]
    expected_rows = pd.DataFrame(expected["rows"])
    if name == "severity.ckpt":  # without a leaf, counts and areas were given as 0
        expected_rows = expected_rows.astype(float)
        expected_rows.iloc[0, 1:] = float("nan")
    actual_rows = pd.DataFrame(actual["rows"])[expected_rows.columns]
    # Integer kernels and mask borders round differently on other processors.
    tolerance = 0.05 if "int8" in name or "severity" in name else 2e-3
    pd.testing.assert_frame_equal(
        actual_rows, expected_rows, check_dtype=False, rtol=tolerance, atol=tolerance / 10
    )


@pytest.mark.parametrize("name", ["detector_last.ckpt", "compact_last.ckpt"])
def test_a_saved_run_resumes(name, data):
    path = DIRECTORY / "models" / name
    model, checkpoint = leafspot.load_model(path), torch.load(path)
    trainer = leafspot.make_trainer(max_epochs=checkpoint["epoch"] + 2, **QUIET)
    trainer.fit(model, data.crops() if "compact" in name else data, ckpt_path=path)
    assert trainer.global_step == checkpoint["global_step"] + trainer.num_training_batches
    assert model.history[:-1] == checkpoint["history"]
