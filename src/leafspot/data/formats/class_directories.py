"""A directory for each class, with or without split directories above or below them."""

from leafspot.data.formats.file_index import FileIndex
from leafspot.data.formats.layout import count_common_prefix, parse_split_name
from leafspot.data.formats.split_lists import read_split_lists
from leafspot.structures import Annotation, LabelRecord


def read_class_directories(file_index: FileIndex) -> list[LabelRecord]:
    directories_by_photo = {
        photo: [
            n for n in file_index.get_directories(photo) if n not in file_index.split_directories
        ]
        for photo in file_index.photos
    }
    # Unpacking an archive often wraps the classes in one or two further directories.
    nested = list(filter(None, directories_by_photo.values()))
    depth = min(count_common_prefix(nested), max(map(len, nested), default=1) - 1)
    records, log = [], file_index.log
    for photo, directories in directories_by_photo.items():
        if len(directories) <= depth:
            log.record_exclusion("photos outside any class directory", photo)
        elif file_index.is_mask(photo, tuple(directories[: depth + 1])):
            log.record_repair("mask, not used", photo)
        else:
            name, *subdirectories = directories[depth:]
            if subdirectories:
                log.record_repair(f"subdirectory {subdirectories[0]!r} read as {name!r}", photo)
            records.append(
                LabelRecord(photo, photo, [Annotation(name)], file_index.get_split(photo))
            )

    ancestors = {
        parent
        for photo in file_index.labelled_photos.union(r.photo_path for r in records)
        for parent in photo.parents
    }
    names = {record.annotations[0].name for record in records}
    parents = {p.parent for p in ancestors if p.name in names and file_index.root in p.parents}
    for child in sorted(child for parent in parents for child in parent.iterdir()):
        is_expected = (
            child.name in names or parse_split_name([child.name]) or child.name[0] in "._@"
        )
        if child.is_dir() and child not in ancestors and not is_expected:
            log.record_exclusion("class directories without photos", child)
    read_split_lists(file_index)
    return records
