"""The files that describe a YOLO dataset: `data.yaml`, Darknet's `obj.data`, and `classes.txt`."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from leafspot._utils.text import normalise_name
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.formats.layout import Directories, parse_split_name, strip_role_names
from leafspot.data.formats.parsing import decode_text, read_bytes, read_lines
from leafspot.data.formats.split_lists import read_split_list
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.errors import DataError
from leafspot.structures import SPLITS

_NAME_LIST_FILES = ("classes.txt", "_darknet.labels", "labels.txt")


class Schema(NamedTuple):
    """How to read the label rows below the directory of `path`."""

    path: Path
    names: dict[int, str]
    keypoint_value_count: int = 0


def is_name_list(path: Path) -> bool:
    return path.name.lower() in _NAME_LIST_FILES or path.suffix.lower() == ".names"


def read_schemas(file_index: FileIndex) -> dict[Directories, Schema]:
    """Return the schema of each directory that has one, and fill `file_index.listed_splits`."""
    schemas: dict[Directories, Schema] = {}
    name_log = ValidationLog()  # `skip_bad` must not skip a list of names: classes could swap
    for path in file_index.list_by_suffix(".yaml", ".yml", ".data"):
        settings = {}
        with file_index.log.catch_errors(path):
            settings = _parse_settings(path, file_index.encoding)
            if settings.keys() & {"names", "nc"} or isinstance(settings.get("train"), str):
                _read_splits(file_index, path, settings)
        if "names" in settings and path.suffix.lower() != ".data":
            with name_log.catch_errors(path):
                names = _parse_class_names(settings["names"])
                if float(settings.get("nc", len(names))) != len(names):
                    raise DataError(f"has nc: {settings['nc']} but {len(names)} names. Correct it.")
                point_count, dimension_count = map(int, settings.get("kpt_shape", (0, 0)))
                _add_schema(schemas, file_index, Schema(path, names, point_count * dimension_count))
    for path in filter(is_name_list, file_index.files):
        with name_log.catch_errors(path):
            if names := _parse_class_names(read_lines(path, file_index.encoding)):
                _add_schema(schemas, file_index, Schema(path, names))
    name_log.raise_or_warn(skip_bad=False)
    file_index.declared_class_names |= {
        n for schema in schemas.values() for n in schema.names.values()
    }
    return schemas


def find_schema(schemas: dict[Directories, Schema], directories: Directories) -> Schema | None:
    """Return the schema of the nearest enclosing directory."""
    key = strip_role_names(directories)
    return next((schemas[key[:n]] for n in range(len(key), -1, -1) if key[:n] in schemas), None)


def get_default_schema(schemas: dict[Directories, Schema], class_names: Sequence[str]) -> Schema:
    """Return the root's schema, or the one common to all subdirectories, or else `class_names`."""
    values = list(schemas.values())
    are_equal = values and all(schema[1:] == values[0][1:] for schema in values)
    return schemas.get(()) or (
        values[0] if are_equal else Schema(Path(), dict(enumerate(class_names)))
    )


def read_class_names(directory: Path) -> dict[int, str]:
    """Return the names of the class ids that the labels in `directory` use, if it has any."""
    schemas = read_schemas(FileIndex(directory)) if directory.is_dir() else {}
    names, *others = [schema.names for schema in schemas.values()] or [{}]
    if any(other != names for other in others):
        raise DataError(f"{directory}: its lists of classes differ. Change folder=.")
    return names


def encode_class_names(names: dict[int, str]) -> bytes:
    """Return the content of `classes.txt`, for LabelImg."""
    class_ids = range(max(names, default=-1) + 1)
    return "".join(f"{names.get(i, f'unused {i}')}\n" for i in class_ids).encode()


def encode_settings(class_names: list[str], splits: Iterable[str]) -> bytes:
    """Return the content of `data.yaml`, for trainers."""
    settings = {split: split for split in splits} | {"names": class_names}
    return yaml.safe_dump(settings, allow_unicode=True, sort_keys=False).encode()


def _parse_settings(path: Path, encoding: str | None) -> dict[str, Any]:
    if path.suffix.lower() == ".data":  # other programs use this suffix for binary files
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            rows = [row.partition("#")[0].partition("=") for row in file.readlines(1 << 16)]
        return {key.strip(): value.strip() for key, _, value in rows}
    try:  # the base loader keeps every value text: a class may be called "no"
        settings = yaml.load(decode_text(read_bytes(path), encoding), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error
    if not isinstance(settings, dict):
        return {}
    return {key: value for key, value in settings.items() if value not in ("", "null", "~")}


def _parse_class_names(names: Any) -> dict[int, str]:
    if isinstance(names, str):
        raise ValueError("names must be a list or a mapping")
    pairs: Iterable[Any] = names.items() if isinstance(names, dict) else enumerate(names)
    names_by_id = {int(class_id): name.strip() for class_id, name in pairs}
    if blank_ids := [class_id for class_id, name in names_by_id.items() if not name]:
        raise DataError(f"has a blank name for class {blank_ids[0]}. Remove that line, or name it.")
    return names_by_id


def _add_schema(schemas: dict[Directories, Schema], file_index: FileIndex, schema: Schema) -> None:
    """Add a schema. A name list overrides that of a parent directory, but never a YAML file."""
    directories = file_index.get_directories(schema.path)
    key, outer = strip_role_names(directories), find_schema(schemas, directories)
    if outer and (key in schemas or is_name_list(schema.path) > is_name_list(outer.path)):
        for class_id in sorted(outer.names.keys() & schema.names.keys()):
            name, outer_name = schema.names[class_id], outer.names[class_id]
            if normalise_name(name) != normalise_name(outer_name):
                raise DataError(
                    f"names class {class_id} {name!r}, but {outer.path} names it {outer_name!r}. "
                    "Keep the one that the labels were made with."
                )
        schema = outer._replace(names=schema.names | outer.names)
    schemas[key] = schema


def _read_splits(file_index: FileIndex, path: Path, settings: dict[str, Any]) -> None:
    entries = [
        (split, entry)
        for split in SPLITS
        for key, value in settings.items()
        if parse_split_name([key]) == split
        for entry in ([value] if isinstance(value, str) else value)
        if entry
    ]
    directory_splits: dict[tuple[str, ...], str] = {}
    missing = []
    for split, entry in entries:
        declared_path = PureWindowsPath(settings.get("path", ""), entry)
        target = _resolve_path(file_index, path, declared_path)
        if target and target.is_file():
            read_split_list(file_index, target, split, target)
        # Of a stale `train/images`, only `images` may exist, which holds every split.
        elif target and (
            file_index.get_split(target / "_") or not parse_split_name(declared_path.parts[-2:])
        ):
            directory_splits.setdefault(target.parts, split)
        else:
            missing.append(entry)
    unassigned = set()
    for photo in file_index.photos:
        prefixes = (photo.parts[:length] for length in range(len(photo.parts), 0, -1))
        if photo_split := next(filter(None, map(directory_splits.get, prefixes)), None):
            file_index.listed_splits.setdefault(photo, photo_split)
        elif not (
            photo in file_index.listed_splits
            or file_index.get_split(photo)
            or file_index.is_mask(photo)
        ):
            unassigned.add(photo.parent)
    # Roboflow names a test split that it did not export; one flat directory has no splits to lose.
    is_flat = (
        len(unassigned) == 1 and not file_index.listed_splits and not file_index.split_directories
    )
    if missing and unassigned and not (is_flat and ".txt" not in "".join(missing)):
        file_index.log.record_error(
            path,
            f"names {missing}, not found here, while the photos in {min(unassigned)} have no "
            "split. Correct the paths, or remove them.",
        )


def _resolve_path(
    file_index: FileIndex, settings_path: Path, declared_path: PureWindowsPath
) -> Path | None:
    """Return the longest suffix that exists here of `declared_path`, another machine's path."""
    names = [name for name in declared_path.parts if name not in ("..", declared_path.anchor)]
    bases = [base for base in settings_path.parents if base.is_relative_to(file_index.root)]
    candidates = (base.joinpath(*names[start:]) for start in range(len(names)) for base in bases)
    return next(filter(Path.exists, candidates), None) if names else settings_path.parent
