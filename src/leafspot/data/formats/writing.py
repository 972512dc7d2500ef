"""Write labels or predictions in the format of a labelling tool."""

import filecmp
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from leafspot._utils.files import complete_pending_write, write_files_atomically
from leafspot._utils.text import normalise_name
from leafspot.data.formats import coco, labelme, voc, yolo, yolo_settings
from leafspot.errors import DataError, DataWarning
from leafspot.results import Detections
from leafspot.structures import Sample

type Format = Literal["voc", "coco", "yolo", "labelme"]
type _Placements = Sequence[tuple[Path, Sample]]  # each sample, with its photo's output path

_ENCODERS = {"voc": (".xml", voc.encode_voc), "labelme": (".json", labelme.encode_labelme)}


def write_labels(
    items: Iterable[Sample | Detections] | Mapping[str, Iterable[Sample | Detections]],
    folder: str | os.PathLike[str],
    format: Format = "voc",
    *,
    overwrite: bool = False,
) -> None:
    """Write samples or predictions as a dataset that its DataModule and labelling tool open.

    Label files go beside the photos. A photo that is not below `folder` already is copied there.
    All files are committed together, so an interrupted call leaves no partial dataset.

    Args:
        items: Samples or `Detections`, or a mapping from split names to them.
        folder: The photos' directory, to pre-label them, or a new one.
        format: `"voc"`, `"coco"`, `"yolo"` or `"labelme"`. All but VOC keep polygons and masks.
        overwrite: Replace label files that differ.

    Raises:
        DataError: An item has no photo file or no boxes, two items need the same output path, or
            a label file would be replaced without `overwrite`. Nothing is written then.
        ValueError: `format` is unknown.

    Examples:
        >>> leafspot.write_labels(data.samples("val"), "relabel", "labelme")
        >>> len(leafspot.LabelMeDataModule("relabel").samples())
        3
    """
    if format not in ("voc", "coco", "yolo", "labelme"):
        raise ValueError(f'format must be "voc", "coco", "yolo" or "labelme", not {format!r}.')
    root = Path(os.path.abspath(Path(folder).expanduser()))
    complete_pending_write(root)
    splits = {
        split: _assign_output_paths(samples, root / split, format)
        for split, members in (items if isinstance(items, Mapping) else {"": items}).items()
        if (samples := list(map(_to_sample, members)))
    }
    photos = [(path, sample.path) for placements in splits.values() for path, sample in placements]
    label_files = list(_encode_label_files(splits, root, format))
    _check_conflicts(photos, label_files, overwrite)
    with write_files_atomically(root) as staging_directory:
        for path, source in dict[Path, Path | bytes](photos + label_files).items():
            staged_path = staging_directory / path.relative_to(root)
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, bytes):
                staged_path.write_bytes(source)
            elif source != path and not path.exists():
                shutil.copyfile(source, staged_path)


def _to_sample(item: Sample | Detections) -> Sample:
    if item.path is None:
        raise DataError("A prediction made from pixels in memory has no file to label.")
    path = Path(os.path.abspath(item.path))
    if isinstance(item, Sample):
        return replace(item, path=path)
    return Sample(path, item.size, item.boxes, item.labels, item.labels < 0, item.class_names)


def _assign_output_paths(samples: Sequence[Sample], directory: Path, format: Format) -> _Placements:
    """Pair each sample with a path below `directory`. Copies keep distinguishing subdirectories."""
    external_directories = [s.path.parent for s in samples if not s.path.is_relative_to(directory)]
    common_directory = os.path.commonpath(external_directories or [directory])

    def get_output_path(photo: Path) -> Path:
        if photo.is_relative_to(directory):
            return photo
        names = photo.relative_to(common_directory).parts
        if format == "yolo":  # see `_get_yolo_label_path`: use the name only if `directory` does
            prefix = "images" if "images" in directory.parts else ""
            names = (prefix, *("photos" if name == "images" else name for name in names))
        return directory.joinpath(*names)

    return [(get_output_path(sample.path), sample) for sample in samples]


def _encode_label_files(
    splits: Mapping[str, _Placements], root: Path, format: Format
) -> Iterator[tuple[Path, bytes]]:
    samples = [sample for placements in splits.values() for _, sample in placements]
    class_names = list(dict.fromkeys(name for sample in samples for name in sample.class_names))
    if format == "yolo":
        yield from _encode_yolo_files(splits, root, samples, class_names)
    for split, placements in splits.items():
        if format == "coco":
            by_name = {path.relative_to(root / split).as_posix(): s for path, s in placements}
            yield root / split / "_annotations.coco.json", coco.encode_coco(by_name, class_names)
        elif format in _ENCODERS:
            suffix, encode = _ENCODERS[format]
            for path, sample in placements:
                yield (
                    path.with_suffix(suffix),
                    encode(sample.to_annotations(), sample.size, path.name),
                )


def _encode_yolo_files(
    splits: Mapping[str, _Placements], root: Path, samples: list[Sample], class_names: list[str]
) -> Iterator[tuple[Path, bytes]]:
    # New ids would change the meaning of the directory's other label files.
    existing_names = yolo_settings.read_class_names(root)
    names = existing_names or dict(enumerate(class_names))
    ids_by_key = {normalise_name(name): class_id for class_id, name in names.items()}
    if missing := [name for name in class_names if normalise_name(name) not in ids_by_key]:
        raise DataError(f"{root}: its list of classes lacks {missing}. Add them at its end.")
    class_ids = {name: ids_by_key[normalise_name(name)] for name in class_names}
    if any(sample.difficult.any() for sample in samples):
        message = "YOLO has no flag for difficult or ignored boxes: they become ordinary ones."
        warnings.warn(message, DataWarning, stacklevel=4)
    as_polygons = any(any(sample.segmentations or ()) for sample in samples)
    name_list = yolo_settings.encode_class_names(names)
    for split, placements in splits.items():
        for photo, sample in placements:
            path = _get_yolo_label_path(photo, root / split)
            yield path, yolo.encode_yolo(sample, class_ids, as_polygons)
            # LabelImg reads the list in the directory of each label file.
            if not (existing_names and path.with_name("classes.txt").exists()):
                yield path.with_name("classes.txt"), name_list
    if names and not existing_names:
        yield root / "data.yaml", yolo_settings.encode_settings(class_names, filter(None, splits))
        yield root / "classes.txt", name_list


def _get_yolo_label_path(photo: Path, directory: Path) -> Path:
    """Replace the last `images` directory in the path with `labels`, as Ultralytics does."""
    if (adjacent_path := photo.with_suffix(".txt")).exists():
        return adjacent_path
    relative_path = f"/{adjacent_path.relative_to(directory).as_posix()}"
    return directory / "/labels/".join(relative_path.rsplit("/images/", 1))[1:]


def _check_conflicts(
    photos: list[tuple[Path, Path]], label_files: list[tuple[Path, bytes]], overwrite: bool
) -> None:
    """Raise if two sources have one output path, or if an existing file would be lost."""
    sources, contents = dict(photos), dict(label_files)
    errors = [
        f"{path}: another photo has this name. Change folder=."
        for path, photo in photos
        if sources[path] != photo
        or (path != photo and path.exists() and not filecmp.cmp(path, photo, shallow=False))
    ]
    for path, content in dict.fromkeys(label_files):
        if contents[path] != content:
            errors.append(f"{path}: two photos would have this label file. Rename one.")
        elif not overwrite and path.exists() and path.read_bytes() != content:
            errors.append(f"{path}: exists. Change folder=, or pass overwrite=True.")
    if errors:
        raise DataError(errors)
