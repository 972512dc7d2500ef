import os

import pytest
from helpers import write_image

from leafspot import DataError
from leafspot.images.sources import list_files, list_photos


def test_list_files_rejects_unreadable_directory(tmp_path, monkeypatch):
    def deny_access(path):  # permission bits do not bind root
        if str(path).endswith(("rust", "lost+found")):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    for name in ("blight", "rust", "lost+found"):
        write_image(tmp_path / name / "a.jpg")
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", deny_access)
    with pytest.raises(DataError) as error_info:
        list_files(tmp_path)
    assert error_info.value.problems == [
        f"{tmp_path / 'rust'}: cannot be listed (Permission denied)."
    ]


@pytest.mark.parametrize("name", ["rust", "a.txt"])
def test_list_files_rejects_broken_link(tmp_path, name):
    (tmp_path / "a.jpg").symlink_to("unmounted.jpg")
    assert list_files(tmp_path) == [tmp_path / "a.jpg"]  # reported when it is read
    (tmp_path / name).symlink_to("unmounted")
    with pytest.raises(DataError, match=f"{name}: is a broken link to unmounted"):
        list_files(tmp_path)


def test_list_photos_excludes_result_images(tmp_path):
    write_image(tmp_path / "a.jpg.result.jpg")
    assert list_photos(write_image(tmp_path / "a.jpg").parent) == [tmp_path / "a.jpg"]
