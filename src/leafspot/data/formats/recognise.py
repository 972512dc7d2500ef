"""Detect a dataset's format, so that an error can name the DataModule to use."""

from contextlib import suppress

from leafspot.data.formats.file_index import FileIndex

_CONTENT_MARKERS = (
    (".xml", b"<annotation", "VOCDataModule"),
    (".json", b'"shapes"', "LabelMeDataModule"),
    (".json", b'"images"', "COCODataModule"),
    (".json", b'"categories"', "COCODataModule"),
    (".json", b'"annotations"', "COCODataModule"),
)


def suggest_data_module(file_index: FileIndex) -> str | None:
    for suffix, marker, class_name in _CONTENT_MARKERS:
        for path in file_index.list_by_suffix(suffix)[:20]:
            with suppress(OSError), path.open("rb") as file:
                if marker in file.read(1 << 16):
                    return class_name
    stems = {photo.stem for photo in file_index.photos}
    return (
        "YOLODataModule"
        if any(p.stem in stems for p in file_index.list_by_suffix(".txt"))
        else None
    )
