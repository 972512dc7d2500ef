"""Interpret the names of directories and files: splits, roles, and the photo of a label file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

type Directories = tuple[str, ...]  # the names between a dataset's root and a file
type _Pattern = tuple[Directories, Directories | None]  # a path's prefix and suffix; None if whole

PHOTO_DIRECTORY_NAMES = {"jpegimages", "images", "image", "imgs", "img", "photos"}
MASK_STEM_SUFFIX = re.compile(r"[ _.-](mask|seg|gt|label)$", re.IGNORECASE)
_LABEL_DIRECTORY_NAMES = {
    "annotations",
    "annotation",
    "labels",
    "label",
    "xml",
    "xmls",
    "json",
    "jsons",
}
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing|[ _-]?val)?)|(?P<val>val(?:id|idation)?)"
    r"|(?P<test>test(?:ing)?))(?:\d{4}|[ _-]?(?:set|data|dataset|images))?",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?i:train[ _-]?val)|[A-Z]?[a-z]+|[A-Z]+")


def parse_split_name(names: Iterable[str]) -> str | None:
    """Return the split that the last split name among `names` denotes."""
    matches = [match for name in names if (match := _SPLIT_NAME.fullmatch(name))]
    return matches[-1].lastgroup if matches else None


def find_split_word(name: str) -> str | None:
    """Return the split that a word of `name` denotes, as in `rice_train_v2` or `TestLeaves`."""
    return parse_split_name(_WORD.findall(name))


def find_split_directories(paths: Iterable[Directories]) -> dict[str, str]:
    """Map directory names to splits. `maize_test` is one only at the depth of a `maize_train`."""
    levels: dict[int, dict[str, str]] = defaultdict(dict)
    for path in paths:
        for depth, name in enumerate(path):
            if split := find_split_word(name):
                levels[depth][name] = split
    return {
        name: split
        for level in levels.values()
        for name, split in level.items()
        if parse_split_name([name]) or set(level.values()) > {"train"}
    }


def count_common_prefix(paths: Iterable[Sequence[str]]) -> int:
    """Return the number of leading directory names that all `paths` have in common."""
    levels = zip(*paths, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


@cache
def strip_role_names(directories: Directories) -> Directories:
    """Remove the names that only distinguish photos from labels and masks."""
    roles = PHOTO_DIRECTORY_NAMES | _LABEL_DIRECTORY_NAMES
    return tuple(n for n in directories if n.lower() not in roles and not is_mask_directory((n,)))


def is_photo_directory(directories: Directories) -> bool:
    return any(name.lower() in PHOTO_DIRECTORY_NAMES for name in directories)


@cache
def is_mask_directory(directories: Directories) -> bool:
    return any(
        re.search("masks?$|^masks?[ _-]|^segmentation", name, re.IGNORECASE) for name in directories
    )


class StemIndex:
    """Finds photos by stem, in the directories that correspond best to a label file's.

    Directories correspond by how many leading and trailing names they have in common.

    So `may/labels` corresponds to `may/pictures`, and `boxes/may` to `pictures/may`. Only the best
    match is searched: a label file that lost its photo never takes one of that stem from `june`.
    """

    def __init__(self, photos: Iterable[tuple[Directories, Path]]) -> None:
        self._index: dict[_Pattern, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for directories, photo in photos:
            stem = normalise_stem(photo.stem)
            for patterns in _list_patterns(directories):
                for pattern in patterns:
                    self._index[pattern][stem].append(photo)

    def find_photos(self, directories: Directories, stem: str, recursive: bool) -> list[Path]:
        """With `recursive`, photos in `directories` itself do not hide those in subdirectories."""
        stem = normalise_stem(stem)
        for rank, patterns in enumerate(_list_patterns(directories)):
            indices = [self._index[pattern] for pattern in patterns if pattern in self._index]
            photos = list(dict.fromkeys(p for index in indices for p in index.get(stem, ())))
            if photos or (indices and not (recursive and rank == 0)):
                return photos
        return []


def normalise_stem(stem: str) -> str:
    """Remove what copying between systems changes: case, Unicode form and %-escapes."""
    return unicodedata.normalize("NFC", unquote(stem)).casefold()


@lru_cache(maxsize=1024)
def _list_patterns(directories: Directories) -> list[list[_Pattern]]:
    """Return the patterns that `directories` matches, grouped by length, longest first."""
    names = strip_role_names(directories)
    partial_patterns: list[list[_Pattern]] = [
        [
            (names[:prefix_length], names[len(names) - length + prefix_length :])
            for prefix_length in range(length + 1)
        ]
        for length in range(len(names), -1, -1)
    ]
    return [[(names, None)], *partial_patterns]
