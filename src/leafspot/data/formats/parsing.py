"""Read label files within size limits, and parse their values."""

import json
import math
import os
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any

from leafspot.errors import DataError
from leafspot.structures import Box

_MAX_ANNOTATION_COUNT = 10_000  # in one photo
_MAX_TEXT_BYTES = 16 << 20  # a VOC or YOLO file, or a list of names
_MAX_JSON_BYTES = 256 << 20  # COCO holds a whole dataset, and LabelMe embeds the photo


def read_bytes(path: Path, max_bytes: int = _MAX_TEXT_BYTES) -> bytes:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise DataError(f"is over the limit of {max_bytes >> 20} MB for such a file.")
        return file.read()


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines of a text file, stripped, up to the last one that is not blank."""
    return [line.strip() for line in decode_text(read_bytes(path), encoding).rstrip().splitlines()]


def read_json(path: Path, encoding: str | None) -> Any:
    content = read_bytes(path, _MAX_JSON_BYTES)
    return json.loads(decode_text(content, encoding) if encoding else content)


def decode_text(content: bytes, encoding: str | None) -> str:
    """Refuse UTF-8 under another `encoding`: most codecs accept it, and garble the class names."""
    if encoding and b"\0" not in content:  # ASCII text in UTF-16 is valid UTF-8
        utf8_text = content.decode("utf-8-sig", "replace")
        requested_text = content.decode(encoding, "replace").removeprefix("\ufeff")
        if "\ufffd" not in utf8_text and utf8_text != requested_text:
            raise DataError(f"is UTF-8, not {encoding}. Save all label files in one encoding.")
    return content.decode(encoding or "utf-8").removeprefix("\ufeff")


def check_annotation_count(annotations: Sized) -> None:
    if (count := len(annotations)) > _MAX_ANNOTATION_COUNT:
        raise DataError(
            f"has {count:,} boxes in one photo, over the limit of {_MAX_ANNOTATION_COUNT:,}."
        )


def parse_name(value: Any) -> str:
    return "" if value is None else str(value)


def parse_number(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value!r} is not a finite number")
    return number


def parse_flag(value: Any) -> bool:
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return the photo's size according to its label file, unless it is absent, blank or zero."""
    try:
        size = parse_number(width), parse_number(height)
    except TypeError, ValueError:
        return None
    return size if min(size) > 0 else None


def compute_bounds(coordinates: Iterable[Any]) -> Box:
    """Return the box around the points x1, y1, x2, y2, ..., which may be the corners of boxes."""
    numbers = [parse_number(value) for value in coordinates]
    xs, ys = numbers[::2], numbers[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def rotate_box(box: Box, radians: float) -> Box:
    """Return the axis-aligned box around `box` rotated about its centre."""
    if radians == 0:
        return box
    x1, y1, x2, y2 = box
    cos, sin, width, height = map(abs, (math.cos(radians), math.sin(radians), x2 - x1, y2 - y1))
    rotated_size = width * cos + height * sin, width * sin + height * cos
    return make_centred_box((x1 + x2) / 2, (y1 + y2) / 2, *rotated_size)


def make_centred_box(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def has_area(box: Box) -> bool:
    return box[0] != box[2] and box[1] != box[3]
