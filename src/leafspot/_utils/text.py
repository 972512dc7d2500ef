"""Class names, and the escaping of users' text for terminals and spreadsheets."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

from leafspot.errors import LeafspotError, check_type

CSV_ENCODING = "utf-8-sig"  # Excel needs the byte-order mark to read UTF-8
_NO_DISEASE = re.compile("healthy|normal|fresh|nodisease|nondiseased|diseasefree|leaves|leaf")
_NEGATIONS = set(
    "un non not no semi sub less half part partly partially mostly almost nearly".split()  # noqa: SIM905
)
# `Tomato leaf` and `Sigatoka leaf` differ only in that tomato is a crop. With a list of diseases
# instead, one that it lacked would be measured as 0%.
_CROPS = set(
    """almond apple apricot avocado banana barley basil bean beet bellpepper blackgram blueberry
    brinjal cabbage cacao canola cashew cassava cauliflower cherry chickpea chili chilli citrus
    cocoa coconut coffee corn cotton cowpea cucumber durian eggplant grape grapevine groundnut guava
    jackfruit jamun jute lemon lettuce lychee maize mango melon millet mulberry oat okra olive onion
    orange paddy papaya pea peach peanut pear pepper plant plum pomegranate potato pumpkin rapeseed
    raspberry rice rose rubber sorghum soy soyabean soybean spinach squash strawberry sugarbeet
    sugarcane sunflower sweetpotato tea tobacco tomato vine walnut watermelon wheat""".split()  # noqa: SIM905
)


def normalise_name(name: str) -> str:
    """Return the key by which names are compared: the same for `Rust`, `rust ` and `RUST`."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_healthy_class(name: str) -> bool:
    """Return True for names like `Jamun healthy` and `Tomato leaf`, but not `semi-healthy`."""
    words = re.findall(r"[^\W\d_]+", normalise_name(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
    if "healthy" in words:
        return _NEGATIONS.isdisjoint(words[: words.index("healthy")])
    remainder, match_count = _NO_DISEASE.subn("", "".join(words))
    is_plain_leaf = match_count > 0 and (not remainder or remainder in _CROPS)
    return is_plain_leaf or re.search("(?<![不亚亞非半])健康", name) is not None


def hash_names(names: Iterable[str]) -> list[int]:
    """Return an integer for each class, which identifies it in a tensor."""
    return [zlib.crc32(normalise_name(name).encode(errors="backslashreplace")) for name in names]


def validate_class_names(class_names: Iterable[str]) -> list[str]:
    """Return `class_names` as a list, or raise if it is empty or has duplicates."""
    check_type(isinstance(class_names, Iterable), class_names, "class_names as a list of names")
    if isinstance(class_names, str) or not (names := list(map(str, class_names))):
        raise LeafspotError(f"class_names must be a list of names, not {class_names!r}.")
    if duplicates := [key for key, n in Counter(map(normalise_name, names)).items() if n > 1]:
        raise LeafspotError(f"class_names repeats {duplicates}.")
    return names


def map_class_names(
    names: Sequence[str], target_names: Sequence[str], error_message: str = ""
) -> list[int]:
    """Return the index in `target_names` of each of `names`.

    Without an `error_message`, errors describe them as the classes of a model and of a dataset.
    """
    name_to_index = {normalise_name(name): index for index, name in enumerate(target_names)}
    if unknown := [name for name in names if normalise_name(name) not in name_to_index]:
        raise LeafspotError(
            f"{error_message}: {sorted(set(unknown))}. It has {list(target_names)}."
            if error_message
            else f"The data has classes that the model lacks: {unknown}. The model has "
            f"{list(target_names)}. To add them, call "
            f"model.with_classes({[*target_names, *unknown]})."
        )
    return [name_to_index[normalise_name(name)] for name in names]


def escape_control_characters(text: object) -> str:
    """Escape the characters that a terminal would interpret or could not encode."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text)
    )


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
