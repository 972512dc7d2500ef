"""Find the mask file of each photo."""

import re
from contextlib import suppress
from pathlib import Path

from leafspot.data.formats.file_index import MISSING_PHOTO_MESSAGE, FileIndex
from leafspot.data.formats.layout import MASK_STEM_SUFFIX
from leafspot.data.formats.split_lists import read_split_lists
from leafspot.errors import DataError
from leafspot.images.decoding import open_photo
from leafspot.structures import Annotation, LabelRecord

_MASK_PREFIX = re.compile(r"^(mask|seg|gt|label)[ _.-]", re.IGNORECASE)
_WORD_BOUNDARY = re.compile(r"[ _.-]|(?<=\d)(?=[^\W\d])|(?<=[a-z])(?=[A-Z])")


def read_mask_files(file_index: FileIndex, directory_name: str | None) -> list[LabelRecord]:
    def is_mask(path: Path) -> bool:
        directories = file_index.get_directories(path)
        return (
            directory_name in directories
            or file_index.is_mask(path)
            or bool(MASK_STEM_SUFFIX.search(path.stem))
        )

    images = file_index.photos
    masks = list(filter(is_mask, images)) or list(filter(_has_few_colours, images))
    file_index.set_photos(sorted(set(images) - set(masks)))
    if directory_name is not None:
        masks = [path for path in masks if directory_name in file_index.get_directories(path)]
    elif any("SegmentationClass" in file_index.get_directories(path) for path in masks):
        masks = [p for p in masks if "SegmentationObject" not in file_index.get_directories(p)]
    records: dict[Path, LabelRecord] = {}
    for mask in masks:
        with file_index.log.catch_errors(mask):
            photo = _find_photo(file_index, mask)
            if photo is None:
                raise DataError(MISSING_PHOTO_MESSAGE)
            file_index.labelled_photos.add(photo)
            if photo in records:
                raise DataError(
                    f"and {records[photo].label_path} are masks of one photo. "
                    "Name one directory in masks=."
                )
            with open_photo(mask) as mask_decoder, open_photo(photo) as photo_decoder:
                mask_decoder.image.load()
                sizes = (*mask_decoder.size, *photo_decoder.size)
            if sizes[:2] != sizes[2:]:
                raise DataError(
                    "is {} x {}, but its photo is {} x {}. Draw it again.".format(*sizes)
                )
            split = file_index.get_split(photo) or file_index.get_split(mask)
            records[photo] = LabelRecord(photo, mask, [Annotation("leaf")], split, mask=mask)
    for photo in file_index.list_unlabelled_photos(list(records.values()), anywhere=True):
        file_index.log.record_exclusion("photos without a mask", photo)
    read_split_lists(file_index, task="segmentation")
    return list(records.values())


def _has_few_colours(path: Path) -> bool:
    """Distinguish a mask from a photo where no name does."""
    with suppress(DataError), open_photo(path) as decoder:
        decoder.image.draft(None, (128, 128))
        return decoder.image.mode[0] in "IF" or decoder.image.getcolors(256) is not None
    return False


def _find_photo(file_index: FileIndex, mask: Path) -> Path | None:
    """Return the photo whose stem is the longest prefix of the mask's, in whole words."""
    for stem in (mask.stem, _MASK_PREFIX.sub("", mask.stem)):
        ends = [len(stem), *reversed([m.start() for m in _WORD_BOUNDARY.finditer(stem)])]
        for end in filter(None, ends):
            if photo := file_index.find_listed_photo(stem[:end], mask, file_index.get_split(mask)):
                return photo
    return None
