from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, make_image, write_file, write_image
from PIL import Image

from leafspot import (
    DataError,
    DataWarning,
    ImprovedFasterRCNN,
    LeafspotError,
    predict_to_csv,
    to_csv,
)


class SimulatedKill(BaseException):
    pass


class InterruptibleDetector(ImprovedFasterRCNN):
    max_photo_count, predicted_count = 99, 0

    def stream(self, source, **options):
        for result in super().stream(source, **options):
            if not isinstance(result, DataError):
                if self.predicted_count == self.max_photo_count:
                    raise SimulatedKill
                self.predicted_count += 1
            yield result


@pytest.fixture
def model():
    model = InterruptibleDetector(["=rust"], **TINY, proposals=4, score_threshold=0)
    model.default_framing = model.default_framing._make((64, 64))
    return model


@pytest.fixture
def photos(tmp_path):
    return [
        write_image(tmp_path / "in" / directory / f"{n},叶.jpg")
        for directory in "ab"
        for n in range(3)
    ]


def test_predict_to_csv_matches_to_csv_and_records_unreadable_photo(model, photos, tmp_path):
    to_csv(model.predict(photos), "expected.csv")
    write_file(tmp_path / "in/a/1.jpg", "broken")
    with pytest.warns(DataWarning, match="1 photos could not"):
        table = pd.read_csv(predict_to_csv(model, tmp_path / "in", "out.csv", pictures="plots"))
    (failed_path,) = table.dropna(subset="error")["path"]
    result_rows = table[table["error"].isna()].drop(columns="error").reset_index(drop=True)
    pd.testing.assert_frame_equal(result_rows, pd.read_csv("expected.csv"), atol=1e-3)
    assert failed_path.endswith("1.jpg") and len(list(Path("plots").glob("[ab]/*.jpg"))) == 6
    with pytest.raises(LeafspotError, match="overwrite"):
        predict_to_csv(model, photos, "out.csv")


def test_predict_to_csv_takes_columns_from_first_readable_photo(model, photos):
    write_file(photos[0], "broken")
    with pytest.warns(DataWarning):
        mixed = pd.read_csv(predict_to_csv(model, photos[:2], "mixed.csv"))
        unreadable = pd.read_csv(predict_to_csv(model, photos[0], "unreadable.csv"))
    assert list(mixed) == ["path", "name", "score", "x1", "y1", "x2", "y2", "error"]
    assert list(unreadable) == ["path", "error"] and model.predicted_count == 1


@pytest.mark.parametrize("truncated_bytes", [0, 1, 30, 150, 10_000])
def test_killed_run_resumes_from_truncated_journal(model, photos, truncated_bytes):
    expected = pd.read_csv(predict_to_csv(model, photos, "expected.csv"))
    model.predicted_count, model.max_photo_count = 0, 4
    with pytest.raises(SimulatedKill):
        predict_to_csv(model, photos, "out.csv")
    (journal,) = Path().glob("out.csv*")
    journal.write_bytes(journal.read_bytes()[: -truncated_bytes or None])
    model.predicted_count, model.max_photo_count = 0, 99
    pd.testing.assert_frame_equal(
        pd.read_csv(predict_to_csv(model, photos, "out.csv")), expected, atol=1e-3
    )
    assert model.predicted_count <= (4 if truncated_bytes < 10_000 else 6) and not journal.exists()


def test_edited_journal_entry_is_predicted_again(model, photos):
    model.max_photo_count = 4
    with pytest.raises(SimulatedKill):
        predict_to_csv(model, photos, "out.csv")
    journal = Path("out.csv.partial")
    journal.write_bytes(journal.read_bytes().replace(b"rust", b"rot", 1))
    model.predicted_count, model.max_photo_count = 0, 99
    assert set(pd.read_csv(predict_to_csv(model, photos, "out.csv"))["name"]) == {"'=rust"}
    assert model.predicted_count == 3


def test_journal_is_not_reused_by_different_model(model, photos):
    model.max_photo_count = 4
    with pytest.raises(SimulatedKill):
        predict_to_csv(model, photos, "out.csv")
    model.predicted_count, model.max_photo_count, model.score_threshold = 0, 99, 1
    assert pd.read_csv(predict_to_csv(model, photos, "out.csv"))["name"].isna().all()


def test_journal_is_not_reused_for_different_directory(model, photos):
    model.max_photo_count = 2
    with pytest.raises(SimulatedKill):
        predict_to_csv(model, photos[0].parent, "out.csv")
    model.max_photo_count = 99
    table = pd.read_csv(predict_to_csv(model, photos[-1].parent, "out.csv"))
    assert set(table["path"]) == set(map(str, photos[3:]))


def test_resumed_run_reflects_modified_photos(model, photos, tmp_path):
    write_file(photos[0], "broken")
    model.max_photo_count = 4
    with pytest.raises(SimulatedKill):
        predict_to_csv(model, tmp_path / "in", "out.csv", pictures="plots")
    write_image(photos[0])  # repaired
    write_image(photos[1], (48, 64), seed=1)  # replaced
    photos[2].unlink()
    Path("plots/b", f"{photos[3].name}.result.jpg").unlink()
    write_image(tmp_path / "in/a/00.jpg")
    model.predicted_count, model.max_photo_count = 0, 99
    resumed = predict_to_csv(model, tmp_path / "in", "out.csv", pictures="plots")
    assert (
        model.predicted_count == 5 and len(list(Path("plots/b").iterdir())) == 3
    )  # photos[4] is reused
    expected = pd.read_csv(predict_to_csv(model, tmp_path / "in", "expected.csv"))
    pd.testing.assert_frame_equal(pd.read_csv(resumed), expected, atol=1e-3)


@contextmanager
def limit_file_size(byte_count):
    """Writes past `byte_count` fail midway, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("plot_directory", [None, "plots"])
def test_full_disk_preserves_existing_files_and_run_resumes(model, photos, plot_directory):
    options = {"pictures": plot_directory, "overwrite": True}
    expected = pd.read_csv(predict_to_csv(model, photos, "out.csv", **options))
    old_files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(OSError), limit_file_size(1000):
        predict_to_csv(model, photos, "out.csv", **options)
    with pytest.raises(OSError), limit_file_size(1000):
        to_csv(expected, "out.csv")
    assert {path: path.read_bytes() for path in old_files} == old_files
    resumed = pd.read_csv(predict_to_csv(model, photos, "out.csv", **options))
    pd.testing.assert_frame_equal(resumed, expected, atol=1e-3)
    assert {path for path in Path().rglob("*") if path.is_file()} == set(old_files)


def test_stream_reads_buffer_reusing_generator_lazily(model):
    frames, read_count = [np.array(make_image(seed)) for seed in range(3)], 0

    def generate_frames():
        nonlocal read_count
        buffer = np.empty_like(frames[0])
        for read_count in range(1, 1000):
            buffer[:] = frames[(read_count - 1) % 3]
            yield buffer

    stream = model.stream(generate_frames())
    for expected, actual in zip(model.predict(frames), stream, strict=False):
        assert np.array_equal(actual.photo, expected.photo)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-2)
    assert read_count < 20


def test_stream_yields_error_for_truncated_image_only(model, photos):
    write_file(photos[1], photos[1].read_bytes()[:-200])
    first, error, third = model.stream(Image.open(path) for path in photos[:3])
    assert isinstance(error, DataError) and (first.source_index, third.source_index) == (0, 2)
