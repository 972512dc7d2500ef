"""Convert labels, as their files state them, to valid annotations on the EXIF-transposed photo."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from leafspot._utils.text import escape_control_characters, normalise_name
from leafspot.data.catalog.metadata import ImageMetadata
from leafspot.data.formats.file_index import FileIndex
from leafspot.data.formats.parsing import compute_bounds
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.errors import DataError
from leafspot.images.conversion import Size
from leafspot.images.decoding import get_oriented_size
from leafspot.structures.annotations import BACKGROUND_NAMES, IGNORE_NAME, Annotation, LabelRecord
from leafspot.structures.geometry import Box, Geometry, Polygon, RunLengthMask, merge_masks

type LabelFrame = Literal["auto", "upright", "raw"]

_MAX_OVERSHOOT = 0.05  # as a fraction of the photo's width or height
_RESERVED_NAMES = {IGNORE_NAME, *BACKGROUND_NAMES}


def normalise_annotations(
    record: LabelRecord, metadata: ImageMetadata, frame: LabelFrame, log: ValidationLog
) -> list[Annotation]:
    """Return the record's annotations in pixels: ordered, clipped, transposed and unique."""
    for name in {annotation.name.strip() for annotation in record.annotations}:
        if not name:
            raise DataError("has an object without a name. Name it.")
        if not name.isprintable() and escape_control_characters(name) != name:
            raise DataError(f"has a control character in the name {name!r}. Remove it.")
    if not record.annotations or not record.annotations[0].box:
        return list(record.annotations)
    if not record.is_relative and all(max(a.box) <= 1 + _MAX_OVERSHOOT for a in record.annotations):
        raise DataError(
            f"has no coordinate above 1 for {record.photo_path.name}. This format takes pixels: "
            "multiply them by the photo's width and height."
        )
    orientation = metadata.orientation if _is_raw_frame(record, metadata, frame, log) else 1
    size = get_oriented_size(metadata.size, orientation)
    unique: dict[tuple[str, Box], Annotation] = {}
    for name, box, difficult, area, segmentation in record.annotations:
        box = _clip_box(box, size, record, log)
        if _compute_area(box) == 0:
            log.record_repair("box without area, dropped", record.label_path)
            continue
        segmentation = segmentation and _clip_segmentation(segmentation, size, record, log)
        annotation = Annotation(name, box, difficult, area, segmentation)
        key = normalise_name(name), box
        if (first := unique.setdefault(key, annotation)) is annotation:
            continue
        log.record_repair("duplicate box, merged", record.label_path)
        if segmentation and first.segmentation and segmentation != first.segmentation:
            segmentation = merge_masks([first.segmentation, segmentation], size)
        unique[key] = first._replace(segmentation=segmentation or first.segmentation)
    return [
        a if orientation == 1 else _transpose_annotation(a, size, orientation)
        for a in unique.values()
    ]


def _clip_box(box: Box, size: Size, record: LabelRecord, log: ValidationLog) -> Box:
    (x1, y1, x2, y2), (width, height) = box, size
    if x1 > x2 or y1 > y2:
        log.record_repair("swapped corners, ordered", record.label_path)
        x1, y1, x2, y2 = compute_bounds(box)
    if record.is_relative:
        x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
    box, clipped = (x1, y1, x2, y2), (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
    if clipped != box:
        overshoot = max(abs(a - b) / n for a, b, n in zip(box, clipped, size * 2, strict=True))
        if overshoot > _MAX_OVERSHOOT and _compute_area(clipped) < _compute_area(box) / 2:
            raise DataError(
                f"has the box {box}, outside its {width} x {height} photo. "
                "Was the photo cropped or resized? Restore it, or label it again."
            )
        if overshoot > 1e-5:  # a smaller one is the rounding of a YOLO row
            log.record_repair("box partly outside its photo, clipped", record.label_path)
    return clipped


def _clip_segmentation(
    geometry: Geometry, size: Size, record: LabelRecord, log: ValidationLog
) -> Geometry | None:
    if isinstance(geometry, Polygon):
        if record.is_relative:  # rounding restores the vertices that `encode_yolo` divided
            geometry = Polygon((ring * size).round(7) for ring in geometry.rings)
        if (polygon := geometry.clip_rings(size)).rings:
            return polygon
    elif geometry.size == size and geometry.area:
        return geometry
    reason = "empty or wrongly sized polygons or masks (boxes kept) of photos"
    log.record_exclusion(reason, record.photo_path)
    return None


def _compute_area(box: Box) -> float:
    width, height = box[2] - box[0], box[3] - box[1]
    return width * height if min(width, height) > 1e-3 else 0


def _is_raw_frame(
    record: LabelRecord, metadata: ImageMetadata, frame: LabelFrame, log: ValidationLog
) -> bool:
    """Return whether the labels refer to the stored pixels, before the EXIF transposition."""
    declared_size, (width, height) = record.declared_size, metadata.size
    if declared_size and declared_size not in ((width, height), (height, width)):
        raise DataError(
            f"declares a size of {declared_size[0]:g} x {declared_size[1]:g}, but "
            f"{record.photo_path.name} is {width} x {height}: it was resized after labelling. "
            "Restore it, or label it again."
        )
    if frame != "auto":
        return frame == "raw"
    is_swapped, swaps_axes = declared_size not in (None, metadata.size), metadata.orientation >= 5
    if is_swapped and swaps_axes:
        log.record_repair("labelled before the EXIF transposition, transposed", record.label_path)
    elif is_swapped:
        long_axis_end = max(a.box[2 if width > height else 3] for a in record.annotations)
        if long_axis_end <= min(width, height) + 1:
            raise DataError(
                f"swaps the width and height of {record.photo_path.name}, which may have been "
                "rotated after labelling. Rotate it back or, if its boxes fit, pass "
                'label_frame="upright".'
            )
        log.record_repair("width and height swapped in the label file", record.label_path)
    elif metadata.orientation > 1 and not (swaps_axes and declared_size and width != height):
        repair = 'EXIF orientation, labels taken as upright (else: label_frame="raw")'
        log.record_repair(repair, record.photo_path)
    return is_swapped and swaps_axes


def _transpose_annotation(
    annotation: Annotation, stored_size: Size, orientation: int
) -> Annotation:
    """Map an annotation from the stored pixels to the EXIF-transposed photo."""
    flips_x, flips_y = orientation in (2, 3, 7, 8), orientation in (3, 4, 6, 7)
    axes = [1, 0] if orientation >= 5 else [0, 1]

    def transpose_points(coordinates: Box | np.ndarray) -> np.ndarray:
        points = np.reshape(coordinates, (-1, 2))
        flipped = np.where([flips_x, flips_y], stored_size - points, points)
        return flipped[:, axes]

    if isinstance(geometry := annotation.segmentation, Polygon):
        geometry = Polygon(map(transpose_points, geometry.rings))
    elif geometry:
        crop = geometry.decode_crop()[:: -1 if flips_y else 1, :: -1 if flips_x else 1]
        origin = transpose_points(geometry.box).min(axis=0).tolist()
        size = get_oriented_size(stored_size, orientation)
        geometry = RunLengthMask.from_crop(crop.transpose(axes), origin, size)
    box = compute_bounds(transpose_points(annotation.box).flat)
    return annotation._replace(box=box, segmentation=geometry)


def resolve_reserved_labels(records: Sequence[LabelRecord]) -> None:
    """Remove `_background_`, and replace `__ignore__` with a difficult object of every class."""
    counts = _count_names(records)
    if not (reserved := {name for name in counts if normalise_name(name) in _RESERVED_NAMES}):
        return
    classes = {normalise_name(n): n for n, _ in reversed(counts.most_common()) if n not in reserved}
    for record in records:
        ignored = [a for a in record.annotations if normalise_name(a.name) == IGNORE_NAME]
        record.annotations = [a for a in record.annotations if a.name not in reserved] + [
            annotation._replace(name=name, difficult=True)
            for annotation in ignored
            for name in sorted(classes.values())
        ]


def rename_classes(
    records: list[LabelRecord], rename: Mapping[str, str | None], file_index: FileIndex
) -> list[LabelRecord]:
    """Apply `rename` to the records in place. A new name of None drops the annotation."""
    names = _count_names(records).keys() | file_index.declared_class_names
    keys = set(map(normalise_name, names)) | _RESERVED_NAMES
    if unknown := [name for name in rename if normalise_name(name) not in keys]:
        message = (
            f"{file_index.root}: rename= names {unknown}, but its classes are {sorted(names)}."
        )
        raise DataError([*file_index.log.errors, escape_control_characters(message)])
    new_names = {normalise_name(name): new_name for name, new_name in rename.items()}
    for record in records:
        record.annotations = [
            annotation._replace(name=name)
            for annotation in record.annotations
            if (name := new_names.get(normalise_name(annotation.name), annotation.name)) is not None
        ]
    return records


def resolve_class_names(
    records: Sequence[LabelRecord], order: Sequence[str] | None, log: ValidationLog
) -> tuple[list[str], dict[str, int]]:
    """Return the class names, each in its commonest spelling, and the label of every spelling."""
    counts, spellings = _count_names(records), defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name != name.lower(), name)):
        spellings[normalise_name(name)].append(unicodedata.normalize("NFC", name))
    names = list(order or sorted(" ".join(variants[0].split()) for variants in spellings.values()))
    indices = {normalise_name(name): index for index, name in enumerate(names)}
    labels = {name: indices[key] for name in counts if (key := normalise_name(name)) in indices}
    for record in records:
        for name in dict.fromkeys(annotation.name for annotation in record.annotations):
            if name not in labels:
                message = f"{name!r} is not in class_names. Add it, or map it with rename=."
                log.record_error(record.label_path, message)
            elif name != names[labels[name]]:
                log.record_repair(f"{name!r} read as {names[labels[name]]!r}", record.label_path)
    return names, labels


def _count_names(records: Sequence[LabelRecord]) -> Counter[str]:
    return Counter(annotation.name for record in records for annotation in record.annotations)
