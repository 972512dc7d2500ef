"""COCO: one JSON file for all the photos of a split."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from leafspot._utils.text import normalise_name
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.formats.layout import find_split_word
from leafspot.data.formats.parsing import (
    check_annotation_count,
    has_area,
    parse_flag,
    parse_name,
    parse_number,
    parse_size,
    read_json,
    rotate_box,
)
from leafspot.errors import DataError
from leafspot.structures import Annotation, Box, LabelRecord, Polygon, RunLengthMask, Sample

_XYXY_ABS, _XYWH_ABS = 0, 1  # detectron2's `bbox_mode`


def read_coco(file_index: FileIndex) -> list[LabelRecord]:
    records, log = list[LabelRecord](), file_index.log
    for path in file_index.list_by_suffix(".json"):
        with log.catch_errors(path):
            document = read_json(path, file_index.encoding)
            if isinstance(document, dict) and {"images", "categories"} <= document.keys():
                records += _read_document(file_index, path, document)
            else:
                log.record_repair("not a COCO file, not used", path)
    if log.unusable_paths - {record.label_path for record in records}:
        # An unreadable file might list any of these, so none can be assumed to be healthy.
        for photo in sorted(set(file_index.photos) - {record.photo_path for record in records}):
            if not file_index.is_mask(photo):
                file_index.labelled_photos.add(photo)
                log.record_exclusion("photos that an unusable COCO file may list", photo)
    return records


def _read_document(file_index: FileIndex, path: Path, document: Any) -> Iterator[LabelRecord]:
    names, entries_by_image = _get_category_names(document["categories"]), _group_entries(document)
    file_index.declared_class_names.update(names.values())
    split = find_split_word(path.stem) or file_index.get_split(path)
    for image in document["images"]:
        with file_index.log.catch_errors(path):
            file_name, entries = image["file_name"], entries_by_image[image["id"]]
            photo = file_index.find_listed_photo(file_name, path, split)
            if not (photo := photo or file_index.find_listed_photo(file_name, path)):
                raise DataError(f"lists {file_name!r}, which has no photo. Restore the photo.")
            file_index.labelled_photos.add(photo)
            if not entries and file_index.is_mask(photo, file_index.get_directories(path)):
                file_index.log.record_repair("mask, not used", photo)
                continue
            check_annotation_count(entries)
            try:
                annotations = [_parse_entry(e, names[e["category_id"]]) for e in entries]
            except ValueError as error:
                raise DataError(f"annotations of {file_name!r}: {error}") from error
            for entry, annotation in zip(entries, annotations, strict=True):
                if not annotation.segmentation and any(entry.get("segmentation") or ()):
                    file_index.log.record_exclusion("malformed masks (boxes kept) of photos", photo)
            size = parse_size(image.get("width"), image.get("height"))
            yield LabelRecord(photo, path, annotations, split or file_index.get_split(photo), size)


def _group_entries(document: Any) -> dict[Any, list[Any]]:
    """Return the `annotations` of each image id. Exports repeat or omit their ids: none is used."""
    for kind, key in (("image", "images"), ("category", "categories")):
        ids = {item["id"] for item in document[key]}
        if len(ids) < len(document[key]):
            raise DataError(f"assigns one id to two {key}. Export it again.")
        if unlisted := {entry[f"{kind}_id"] for entry in document["annotations"]} - ids:
            raise DataError(
                f"has annotations of unlisted {kind} ids {sorted(unlisted, key=str)[:10]}. "
                "Export it again."
            )
    entries_by_image = defaultdict(list)
    for entry in document["annotations"]:
        entries_by_image[entry["image_id"]].append(entry)
    return entries_by_image


def _get_category_names(categories: list[Any]) -> dict[Any, str]:
    """Qualify a name that occurs under several supercategories: `maize rust`, `wheat rust`."""
    rows = [
        (c["id"], parse_name(c["name"]), parse_name(c.get("supercategory"))) for c in categories
    ]
    parents_by_name = defaultdict(set)
    for _, name, parent in rows:
        parents_by_name[normalise_name(name)].add(normalise_name(parent))
    return {
        # Roboflow adds the project as a category under "none", and it may have a class's name.
        category_id: f"{parent} {name}".strip()
        if len(parents_by_name[normalise_name(name)] - {"", "none"}) > 1
        else name
        for category_id, name, parent in rows
    }


def _parse_entry(entry: dict[str, Any], name: str) -> Annotation:
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    value, box = entry.get("segmentation"), _parse_box(entry)
    segmentation = _parse_segmentation(value) if value and any(value) else None
    if segmentation and not has_area(box):
        box = segmentation.box
    elif not any(box):
        raise DataError("has neither a bbox nor a segmentation that is valid. Correct it.")
    elif not value:  # CVAT stores a rotated rectangle unrotated, but an ellipse as its mask
        box = rotate_box(box, math.radians(parse_number(attributes.get("rotation") or 0)))
    # CVAT, which writes `occluded`, sets `iscrowd` on every run-length encoded mask.
    is_cvat_mask = "occluded" in attributes and isinstance(value, dict)
    flags = [attributes.get(key) for key in ("is_crowd", "iscrowd", "difficult")]
    flags += [entry.get("ignore"), not is_cvat_mask and entry.get("iscrowd")]
    area = max(parse_number(entry.get("area") or 0), 0) or None
    return Annotation(name, box, any(map(parse_flag, flags)), area, segmentation)


def _parse_box(entry: dict[str, Any]) -> Box:
    if (mode := entry.get("bbox_mode", _XYWH_ABS)) not in (_XYXY_ABS, _XYWH_ABS):
        raise DataError(f"its bbox_mode is {mode!r}, not 0 (xyxy) or 1 (xywh).")
    x, y, third, fourth = map(parse_number, entry.get("bbox") or (0, 0, 0, 0))
    return (x, y, third, fourth) if mode == _XYXY_ABS else (x, y, x + third, y + fourth)


def _parse_segmentation(value: Any) -> Polygon | RunLengthMask | None:
    """Return None if `value` is malformed, as the box may still be valid. Limits are errors."""
    try:
        if isinstance(value, dict):
            return RunLengthMask(value["size"][::-1], value["counts"])
        return Polygon(value if isinstance(value[0], list) else [value])
    except DataError:
        raise
    except ValueError, TypeError, LookupError:
        return None


def encode_coco(samples: Mapping[str, Sample], class_names: list[str]) -> bytes:
    """Encode `samples`, which are keyed by `file_name`."""
    category_ids = {name: index for index, name in enumerate(class_names, 1)}
    images, entries = [], list[dict[str, Any]]()
    for image_id, (file_name, sample) in enumerate(samples.items(), 1):
        width, height = sample.size
        images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for name, (x1, y1, x2, y2), difficult, area, segmentation in sample.to_annotations():
            area = area or (segmentation.to_mask(sample.size).area if segmentation else None)
            entries.append(
                {
                    "id": len(entries) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[name],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": area or (x2 - x1) * (y2 - y1),
                    "iscrowd": int(difficult),
                    "segmentation": segmentation.to_coco() if segmentation else [],
                }
            )
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    document = {"info": {}, "images": images, "annotations": entries, "categories": categories}
    return json.dumps(document, ensure_ascii=False).encode()
