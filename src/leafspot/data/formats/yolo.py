"""YOLO: a text file of rows for each photo, and class names in `data.yaml` or `classes.txt`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from leafspot.data.formats.contours import convert_to_ring
from leafspot.data.formats.file_index import MISSING_PHOTO_MESSAGE, FileIndex
from leafspot.data.formats.layout import find_split_word
from leafspot.data.formats.parsing import (
    check_annotation_count,
    make_centred_box,
    parse_number,
    read_lines,
)
from leafspot.data.formats.yolo_settings import (
    Schema,
    find_schema,
    get_default_schema,
    is_name_list,
    read_schemas,
)
from leafspot.errors import DataError
from leafspot.structures import Annotation, LabelRecord, Sample
from leafspot.structures.geometry import Polygon, make_rectangle

_MAX_COORDINATE = 1.5  # a larger one is not a fraction of the photo's size
_MAX_UNLABELLED_FRACTION = 0.4  # of a split; above it, the labelling may be unfinished


def read_yolo(file_index: FileIndex, class_names: Sequence[str] | None = None) -> list[LabelRecord]:
    """Read the label files. `class_names` name the ids only if the dataset does not."""
    photos, log = {}, file_index.log
    for path in file_index.list_by_suffix(".txt"):
        with log.catch_errors(path):
            if is_name_list(path):
                continue
            if photo := file_index.find_labelled_photo(path):
                photos[path] = photo
            elif _is_label_file(file_index, path):
                raise DataError(MISSING_PHOTO_MESSAGE)
    schemas = read_schemas(file_index) if photos else {}
    default_schema = get_default_schema(schemas, class_names or ())
    records = []
    for path, photo in photos.items():
        schema = find_schema(schemas, file_index.get_directories(path)) or default_schema
        rows = []
        with log.catch_errors(path):
            rows = list(filter(None, read_lines(path, file_index.encoding)))
            check_annotation_count(rows)
            annotations = [_parse_row(row, schema) for row in rows if schema.names]
            split = file_index.get_split(photo)
            records.append(LabelRecord(photo, path, annotations, split, is_relative=True))
        if rows and not schema.names:
            message = f"{path}: no one data.yaml or classes.txt names the classes."
            raise DataError([*log.errors, f"{message} Pass class_names=[...]."])
    return records


def exclude_unfinished_photos(
    file_index: FileIndex, labelled: list[Path], unlabelled: list[Path]
) -> list[Path]:
    """Return `unlabelled`, except where a directory or split has too few label files."""

    def get_groups(photo: Path) -> tuple[Path, str | None]:
        return photo.parent, file_index.listed_splits.get(photo) or file_index.get_split(photo)

    labelled_counts = Counter(group for photo in labelled for group in get_groups(photo))
    members = defaultdict(list)
    for photo in unlabelled:
        for group in get_groups(photo):
            members[group].append(photo)
    excluded: set[Path] = set()
    for group, photos in members.items():
        total = len(photos) + labelled_counts[group]
        is_sparse = not isinstance(group, Path) and len(photos) > _MAX_UNLABELLED_FRACTION * total
        if len(photos) > 1 and (is_sparse or len(photos) == total) and set(photos) - excluded:
            excluded.update(photos)
            file_index.log.record_error(
                photos[0],
                f"is one of {len(photos)} photos without a label file, of {total} in "
                f'{group or file_index.root}. Pass unlabelled="healthy" if they have no lesions, '
                'or unlabelled="skip" if they are not labelled yet.',
            )
    return [photo for photo in unlabelled if photo not in excluded]


def _is_label_file(file_index: FileIndex, path: Path) -> bool:
    """Distinguish a label file that has no photo from a list or a read-me."""
    with path.open("rb") as file:
        words = file.readline(200).split()
    is_in_labels = "labels" in file_index.get_directories(path) and not find_split_word(path.stem)
    return (len(words) >= 5 and words[0].isdigit()) or is_in_labels


def _parse_row(row: str, schema: Schema) -> Annotation:
    class_id, *values = map(parse_number, row.split())
    if class_id not in schema.names:
        raise DataError(f"uses class {class_id:g}, which has no name. Add it to the list of names.")
    if schema.keypoint_value_count:
        if len(values) - 4 - schema.keypoint_value_count not in (0, 1):
            raise DataError(f"has the row {row[:60]!r}, which does not fit kpt_shape. Correct it.")
        values = values[:4]
    if values and max(map(abs, values)) > _MAX_COORDINATE:
        raise DataError(f"has the row {row[:60]!r}. YOLO coordinates are fractions, from 0 to 1.")
    if len(values) % 2 and 0 <= values[-1] <= 1:
        values.pop()  # the confidence of a prediction
    if len(values) < 4 or len(values) % 2:
        raise DataError(f"has the row {row[:60]!r}, neither a box nor a polygon. Correct it.")
    polygon = Polygon([values]) if len(values) > 4 else None
    box = polygon.box if polygon else make_centred_box(*values)
    return Annotation(schema.names[int(class_id)], box, False, None, polygon)


def encode_yolo(sample: Sample, class_ids: Mapping[str, int], as_polygons: bool) -> bytes:
    """Encode boxes or polygons: Ultralytics refuses a mixture. `difficult` cannot be stored."""
    rows, (width, height) = [], sample.size
    for name, box, _, _, segmentation in sample.to_annotations():
        if as_polygons:  # with enough digits for the vertices to read back exactly
            ring = convert_to_ring(segmentation or make_rectangle(box), sample.size)
            values, precision = (ring / sample.size).ravel().tolist(), 12
        else:
            x1, y1, x2, y2 = box
            centre = [(x1 + x2) / 2 / width, (y1 + y2) / 2 / height]
            values, precision = [*centre, (x2 - x1) / width, (y2 - y1) / height], 9
        rows.append(f"{class_ids[name]} {' '.join(f'{v:.{precision}f}' for v in values)}\n")
    return "".join(rows).encode()
