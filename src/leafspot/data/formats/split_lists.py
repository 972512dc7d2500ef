"""Text files that list the photos of a split: `train.txt`, `ImageSets/Main/rust_val.txt`."""

import re
from collections import defaultdict
from pathlib import Path

from leafspot.data.formats import layout, parsing
from leafspot.data.formats.file_index import FileIndex
from leafspot.structures import SPLITS

# A file name and further columns, or a stem and VOC's flag for the presence of a class.
_NAME_WITH_COLUMNS = re.compile(r"(.+?\.[a-z]{3,4})[\s,].*|(.+?)\s+(?:-1|0|1)", re.IGNORECASE)


def read_split_lists(file_index: FileIndex, task: str = "main") -> None:
    """Fill `file_index.listed_splits`, unless the format's settings file already has.

    Only the best set of lists is read: `ImageSets/<task>` outranks the lists of other VOC tasks,
    and `train.txt` outranks `rust_train.txt`.
    """
    if file_index.listed_splits:
        return
    lists = defaultdict(list)
    for path in file_index.list_by_suffix(".txt"):
        split = layout.find_split_word(path.stem)
        if split is None or file_index.has_photo_stem(path.stem):
            continue
        names = [name.lower() for name in file_index.get_directories(path)]
        depth = 2 if names[-2:-1] == ["imagesets"] else int(names[-1:] == ["imagesets"])
        base_path = path.parents[depth] / path.name
        has_plain_name = bool(layout.parse_split_name([path.stem]))
        is_conventional = depth > 0 or (has_plain_name and not names)
        if is_conventional or _starts_with_photo(file_index, path):
            rank = (not is_conventional, depth == 2 and names[-1] != task, not has_plain_name)
            may_overlap = bool(re.search("(?i)train.?val", path.stem))  # so it is read last
            lists[rank].append((may_overlap, SPLITS.index(split), path, base_path))
    # Outside the conventional locations, a lone `test_predictions.txt` states no split.
    ranks = [rank for rank in lists if not rank[0] or any(row[1] == 0 for row in lists[rank])]
    for may_overlap, split_index, path, base_path in sorted(lists[min(ranks)]) if ranks else ():
        read_split_list(file_index, path, SPLITS[split_index], base_path, may_overlap)


def read_split_list(
    file_index: FileIndex, path: Path, split: str, base_path: Path, may_overlap: bool = False
) -> None:
    """Put the photos that a text file names in `split`, unless an earlier list has them."""
    splits, log = file_index.listed_splits, file_index.log
    with log.catch_errors(path):
        for row in filter(None, parsing.read_lines(path, file_index.encoding)):
            photo = _find_row_photo(file_index, row, base_path)
            if photo is None:
                log.record_error(path, f"lists {row!r}, which has no photo. Remove it.")
            elif splits.setdefault(photo, split) != split and not may_overlap:
                log.record_repair(f"listed in two splits, kept in {splits[photo]}", photo)


def _find_row_photo(file_index: FileIndex, row: str, base_path: Path) -> Path | None:
    photo, match = file_index.find_listed_photo(row, base_path), _NAME_WITH_COLUMNS.fullmatch(row)
    return (
        file_index.find_listed_photo(match[1] or match[2], base_path)
        if match and not photo
        else photo
    )


def _starts_with_photo(file_index: FileIndex, path: Path) -> bool:
    """Distinguish a list from a log or read-me that has a split's name."""
    with (
        file_index.log.catch_errors(path),
        path.open(encoding="utf-8-sig", errors="replace") as file,
    ):
        row = file.read(4096).strip().partition("\n")[0].strip()
        return _find_row_photo(file_index, row, path) is not None
    return False
