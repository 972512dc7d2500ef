"""LabelMe: a JSON file of shapes for each photo, which may embed the photo."""

import base64
import hashlib
import io
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from leafspot._utils.files import write_atomically
from leafspot._utils.text import is_healthy_class, normalise_name
from leafspot.data.duplicates.cache import get_cache_directory
from leafspot.data.formats.file_index import MISSING_PHOTO_MESSAGE, FileIndex
from leafspot.data.formats.parsing import (
    check_annotation_count,
    compute_bounds,
    has_area,
    parse_flag,
    parse_name,
    parse_size,
    read_json,
)
from leafspot.errors import DataError
from leafspot.images.conversion import Size
from leafspot.images.decoding import MAX_PIXELS, open_photo
from leafspot.structures.annotations import BACKGROUND_NAMES, Annotation, LabelRecord
from leafspot.structures.geometry import Polygon, RunLengthMask, make_rectangle, merge_masks

_TYPES_WITHOUT_AREA = ("line", "linestrip", "point", "points")
_CIRCLE_VERTEX_COUNT = 64  # the area is within 0.2% of the circle's


def read_labelme(file_index: FileIndex) -> list[LabelRecord]:
    records, log = [], file_index.log
    for path in file_index.list_by_suffix(".json"):
        with log.catch_errors(path):
            document = read_json(path, file_index.encoding)
            if not isinstance(document, dict) or "shapes" not in document:
                log.record_repair("not a LabelMe file, not used", path)
                continue
            photo = file_index.find_labelled_photo(path, document.get("imagePath") or "")
            photo = photo or _extract_embedded_photo(document, path)
            check_annotation_count(all_shapes := document["shapes"])
            shapes = [s for s in all_shapes if s.get("shape_type") not in _TYPES_WITHOUT_AREA]
            for _ in range(len(all_shapes) - len(shapes)):
                log.record_exclusion("lines or points, which have no area", path)
            flags = [name for name, value in (document.get("flags") or {}).items() if value]
            if not shapes and (all_shapes or not all(map(is_healthy_class, flags))):
                log.record_exclusion("photos labelled only with lines, points or flags", photo)
                continue
            size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
            mask_size = (int(size[0]), int(size[1])) if size else _read_photo_size(photo)
            annotations = _parse_shapes(shapes, mask_size)
            records.append(LabelRecord(photo, path, annotations, file_index.get_split(path), size))
    return records


def _read_photo_size(photo: Path) -> Size:
    with open_photo(photo) as decoder:
        return decoder.size


def _extract_embedded_photo(document: dict[str, Any], path: Path) -> Path:
    """Write the photo into the cache, as the dataset's directory is never modified."""
    if not (content := base64.b64decode(document.get("imageData") or "")):
        raise DataError(MISSING_PHOTO_MESSAGE)
    name = path.stem + (".png" if content.startswith(b"\x89PNG") else ".jpg")
    photo = get_cache_directory() / hashlib.sha256(content).hexdigest()[:24] / name
    if not photo.exists() or photo.stat().st_size != len(content):
        with write_atomically(photo) as temporary_path:
            temporary_path.write_bytes(content)
    return photo


def _parse_shapes(shapes: list[dict[str, Any]], size: Size) -> list[Annotation]:
    """Combine the shapes that have the same label and `group_id` into one object."""
    annotations = [_parse_shape(shape, size) for shape in shapes]
    if any(normalise_name(name) in BACKGROUND_NAMES for name in {a.name for a in annotations}):
        _erase_background(annotations, size)
    groups = defaultdict(list)
    for index, (shape, annotation) in enumerate(zip(shapes, annotations, strict=True)):
        group_id = parse_name(shape.get("group_id"))  # without one, the index is a unique key
        groups[normalise_name(annotation.name), group_id or index].append(annotation)
    return [group[0] if len(group) == 1 else _merge_group(group, size) for group in groups.values()]


def _parse_shape(shape: dict[str, Any], size: Size) -> Annotation:
    points, shape_type = shape["points"], shape.get("shape_type")
    box = compute_bounds([value for x, y in points for value in (x, y)])
    segmentation: Polygon | RunLengthMask | None = None
    if shape_type == "circle":
        angles = np.linspace(0, math.tau, _CIRCLE_VERTEX_COUNT, endpoint=False)
        offsets = math.dist(*points) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        segmentation = Polygon([offsets + points[0]])
        box = segmentation.box
    elif shape_type == "mask" and shape.get("mask"):
        image = PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(shape["mask"])))
        if image.width * image.height > min(4 * size[0] * size[1], MAX_PIXELS):
            raise DataError(f"has a mask of {image.size}, larger than its photo. Draw it again.")
        origin = round(box[0]), round(box[1])
        segmentation = RunLengthMask.from_crop(image.convert("L"), origin, size)
        box = box if has_area(box) else segmentation.box
    elif shape_type != "rectangle" and len(points) > 2:
        segmentation = Polygon([points])
    difficult = parse_flag(shape.get("difficult") or (shape.get("flags") or {}).get("difficult"))
    return Annotation(parse_name(shape["label"]), box, difficult, None, segmentation)


def _erase_background(annotations: list[Annotation], size: Size) -> None:
    """Subtract each `_background_` shape from the earlier ones: that is how LabelMe draws holes."""
    background: list[RunLengthMask] = []
    for index, (name, box, _, _, segmentation) in reversed(list(enumerate(annotations))):
        if normalise_name(name) in BACKGROUND_NAMES:
            background = [merge_masks([*background, segmentation or make_rectangle(box)], size)]
        elif background and segmentation:
            complement = RunLengthMask(size, np.insert(background[0].counts, 0, 0))
            remainder = merge_masks([segmentation, complement], size, intersect=True)
            if remainder != segmentation.to_mask(size):
                annotations[index] = annotations[index]._replace(segmentation=remainder)


def _merge_group(group: list[Annotation], size: Size) -> Annotation:
    geometries = [member.segmentation or make_rectangle(member.box) for member in group]
    rings = [geometry.rings[0] for geometry in geometries if isinstance(geometry, Polygon)]
    return group[0]._replace(
        box=compute_bounds(chain.from_iterable(member.box for member in group)),
        difficult=any(member.difficult for member in group),
        segmentation=Polygon(rings) if len(rings) == len(group) else merge_masks(geometries, size),
    )


def encode_labelme(annotations: Sequence[Annotation], size: Size, photo_name: str) -> bytes:
    shapes = [
        {
            "label": annotation.name,
            **geometry_fields,
            "group_id": index if len(components) > 1 else None,
            "flags": {"difficult": True} if annotation.difficult else {},
        }
        for index, annotation in enumerate(annotations)
        for components in [_encode_geometry(annotation)]
        for geometry_fields in components
    ]
    document: dict[str, Any] = {
        "version": "5.4.0",  # the first with mask shapes
        "flags": {},
        "shapes": shapes,
        "imagePath": photo_name,
        "imageData": None,
        "imageWidth": size[0],
        "imageHeight": size[1],
    }
    return json.dumps(document, ensure_ascii=False, indent=1).encode()


def _encode_geometry(annotation: Annotation) -> list[dict[str, Any]]:
    _, box, _, _, segmentation = annotation
    if segmentation is None:
        return [{"points": [box[:2], box[2:]], "shape_type": "rectangle"}]
    if isinstance(segmentation, Polygon):
        return [{"points": ring.tolist(), "shape_type": "polygon"} for ring in segmentation.rings]
    # A mask includes its second corner, so an empty row and column make the corners its box.
    crop, box, buffer = np.pad(segmentation.decode_crop(), (0, 1)), segmentation.box, io.BytesIO()
    Image.fromarray(crop.astype(np.uint8)).save(buffer, "PNG")
    text = base64.b64encode(buffer.getvalue()).decode()
    return [{"points": [box[:2], box[2:]], "shape_type": "mask", "mask": text}]
