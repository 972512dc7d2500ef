"""What a model asks of the DataModule that feeds it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from leafspot.images.fingerprints import Fingerprints
from leafspot.structures.predictions import Leaf
from leafspot.structures.samples import Framing


class LeafExtractor(NamedTuple):
    """A model's way to find each photo's main leaf, as it lends it to a DataModule."""

    find: Callable[[Sequence[Path]], list[Leaf | None]]
    key: str  # changes if what it finds would
    long_side: int


class FeatureEncoder(NamedTuple):
    """A frozen backbone, as a model lends it to a DataModule. `key` changes if its output would."""

    encode: Callable[[Sequence[Tensor]], Tensor]
    key: tuple[type, str]
    views: int
    has_time: Callable[[], bool]  # whether to compute further views of a photo that has one


@dataclass(frozen=True)
class DataRequest:
    """The return value of a model's `make_data_request`. The default asks for nothing.

    Attributes:
        framing: The scale that the model was trained at. A classifier's tile is its whole image.
        fit_fingerprints: Of the images used in `fit`, under `"train"` and `"val"`, to exclude
            from later splits.
        leaf_extractor: Asks for each image's main leaf on black, in place of the whole image.
        encoder: Asks for cached features in place of images. It is set only during `fit`.
        size_divisor: Asks for training batches of boxes as padded tensors, whose height and width
            are multiples of this.
    """

    framing: Framing | None = None
    fit_fingerprints: Mapping[str, Fingerprints] = field(default_factory=dict)
    leaf_extractor: LeafExtractor | None = None
    encoder: FeatureEncoder | None = None
    size_divisor: int | None = None
