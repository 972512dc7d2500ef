"""PASCAL VOC: an XML file for each photo, as LabelImg writes it."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lxml import etree
from lxml.builder import E

from leafspot.data.formats.file_index import MISSING_PHOTO_MESSAGE, FileIndex
from leafspot.data.formats.parsing import (
    check_annotation_count,
    compute_bounds,
    decode_text,
    has_area,
    make_centred_box,
    parse_flag,
    parse_number,
    parse_size,
    read_bytes,
    rotate_box,
)
from leafspot.errors import DataError
from leafspot.images.conversion import Size
from leafspot.structures import Annotation, Box, LabelRecord

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_DECLARES_OTHER_ENCODING = re.compile(rb"<\?xml[^>]*encoding=.(?!utf-?8)", re.IGNORECASE)


def read_voc(file_index: FileIndex, one_based: bool = False) -> list[LabelRecord]:
    records = []
    for path in file_index.list_by_suffix(".xml"):
        with file_index.log.catch_errors(path):
            root = _read_xml(path, file_index.encoding)
            if root.tag == "annotations" or (root.tag != "annotation" and not _count_shapes(root)):
                file_index.log.record_repair("not a VOC file, not used", path)
                continue
            photo = file_index.find_labelled_photo(path, root.findtext("filename", "").strip())
            if photo is None:
                raise DataError(MISSING_PHOTO_MESSAGE)
            if _count_shapes(root) > sum(map(_count_shapes, root.iter("object"))):
                raise DataError("has a shape outside every <object>. Export it as PASCAL VOC.")
            objects = [e for e in root.iter("object") if not parse_flag(e.findtext("deleted"))]
            annotations = [a for element in objects for a in _parse_object(element, one_based)]
            check_annotation_count(annotations)
            size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
            split = file_index.get_split(photo) or file_index.get_split(path)
            records.append(LabelRecord(photo, path, annotations, split, size))
    return records


def _read_xml(path: Path, encoding: str | None) -> Any:
    """Return the root element, with all tags in lower case and without namespaces."""
    content, override = read_bytes(path), None
    if encoding and not _DECLARES_OTHER_ENCODING.match(content):
        content, override = decode_text(content, encoding).encode(), "utf-8"
    parser = etree.XMLParser(
        encoding=override, resolve_entities=False, remove_comments=True, remove_pis=True
    )
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        is_undecodable = "encod" in str(error) or "UTF-8" in str(error)
        raise (UnicodeError if is_undecodable else ValueError)(f"broken XML: {error}") from error
    if next(root.iter(etree.Entity), None) is not None:
        raise DataError("uses XML entities, which are not expanded. Write their text out.")
    for element in root.iter():
        if not (tag := element.tag).islower() or "}" in tag:
            element.tag = tag.rpartition("}")[2].lower()
    return root


def _count_shapes(element: Any) -> int:
    return len(list(element.iter("bndbox", "robndbox", "polygon")))


def _parse_object(element: Any, one_based: bool) -> list[Annotation]:
    """Return a box for each `<bndbox>` child, or else one around the polygons, but no `<part>`."""
    boxes = [_parse_shape(shape) for shape in element.iterchildren("bndbox") if len(shape)]
    polygons = [shape for shape in element.iterchildren("robndbox", "polygon") if len(shape)]
    if polygons and not any(map(has_area, boxes)):
        boxes = [compute_bounds(value for shape in polygons for value in _parse_shape(shape))]
    if not boxes:
        raise DataError("has an <object> without <bndbox>, <robndbox> or <polygon>. Draw it again.")
    attributes = {e.findtext("name"): e.findtext("value") for e in element.iter("attribute")}
    angle = math.radians(parse_number(attributes.get("rotation") or 0))  # as CVAT writes it
    name, difficult = element.findtext("name", ""), parse_flag(element.findtext("difficult"))
    return [
        Annotation(name, rotate_box((x1 - one_based, y1 - one_based, x2, y2), angle), difficult)
        for x1, y1, x2, y2 in boxes
    ]


def _parse_shape(shape: Any) -> Box:
    fields = {child.tag: child.text for child in shape}
    if shape.tag == "bndbox":
        return tuple([parse_number(fields[tag]) for tag in _BOX_TAGS])
    if "cx" in fields:  # roLabelImg
        *cxcywh, angle = (parse_number(fields[tag]) for tag in ("cx", "cy", "w", "h", "angle"))
        return rotate_box(make_centred_box(*cxcywh), angle)
    # Points are <x1>, <y1>, <x2>, ... or <pt><x><y></pt>.
    xs, ys = ([e.text for e in shape.iter() if e.tag[0] == axis] for axis in "xy")
    return compute_bounds(value for point in zip(xs, ys, strict=True) for value in point)


def encode_voc(annotations: Sequence[Annotation], size: Size, photo_name: str) -> bytes:
    """Encode the boxes. The format has no standard form for polygons or masks."""
    objects = (
        E.object(
            E.name(name),
            E.difficult(f"{difficult:d}"),
            E.bndbox(*(E(tag, f"{value:.9g}") for tag, value in zip(_BOX_TAGS, box, strict=True))),
        )
        for name, box, difficult, *_ in annotations
    )
    size_element = E.size(E.width(str(size[0])), E.height(str(size[1])), E.depth("3"))
    root = E.annotation(E.filename(photo_name), size_element, *objects)
    return etree.tostring(root, encoding="utf-8", pretty_print=True)
