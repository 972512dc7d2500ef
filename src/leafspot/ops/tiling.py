"""Detect in overlapping tiles of a large image, and count each lesion once.

An image larger than a tile is processed in passes, from full scale down to a single tile. A pass
reports lesions that are smaller than its tiles' overlap, and so lie entirely in the tile whose core
holds their centre. It leaves larger lesions to the next pass.
"""

import math
from collections.abc import Callable, Sequence
from itertools import batched, pairwise, product
from typing import NamedTuple

from torch import Tensor
from torchvision.transforms.v2.functional import resize

from leafspot.images.conversion import fit_size, get_image_size
from leafspot.ops.boxes import compute_box_centres, compute_box_sizes, rescale_boxes
from leafspot.structures import BoxPredictions, PredictionBatch

_OVERLAP = 0.2  # as a fraction of tile_size
_MAX_SCALE_RATIO = 6  # between consecutive passes
_SIZE_TOLERANCE = 0.25  # two passes measure a lesion differently, so their size ranges overlap
_CENTRE_TOLERANCE = 4  # pixels by which the cores of tiles overlap, for the same reason
_EDGE_MARGIN = 2  # pixels; a box this near an inner edge of its tile is a fragment
_TILE_BATCH_SIZE = 4

type DetectFunction = Callable[[Sequence[Tensor]], list[BoxPredictions]]


class TileSpan(NamedTuple):
    """A tile along one axis: its pixels, and the core in which it reports lesions' centres."""

    start: int
    end: int
    core_start: float
    core_end: float


def compute_pass_sizes(long_side: int, tile_size: int) -> list[int]:
    """Return the image's longer side in each pass, finest first."""
    if long_side <= tile_size:
        return [long_side]
    count = math.ceil(math.log(long_side / tile_size, _MAX_SCALE_RATIO))
    return [round(long_side * (tile_size / long_side) ** (i / count)) for i in range(count + 1)]


def list_passes(image_size: int, tile_size: int) -> list[tuple[int, float, float]]:
    """Return each pass's longer side, and the range of box sides (at `image_size`) it reports."""
    passes, min_size = [], 0.0
    for long_side in compute_pass_sizes(image_size, tile_size):
        limit = (
            math.inf if long_side <= tile_size else _OVERLAP * tile_size * image_size / long_side
        )
        passes.append((long_side, min_size, limit * (1 + _SIZE_TOLERANCE)))
        min_size = limit * (1 - _SIZE_TOLERANCE)
    return passes


def compute_tile_spans(length: int, tile_size: int) -> list[TileSpan]:
    """Return the fewest evenly spaced tiles that cover `length` with the minimum overlap."""
    if length <= tile_size:
        return [TileSpan(0, length, -math.inf, math.inf)]
    step_count = math.ceil((length - tile_size) / (tile_size * (1 - _OVERLAP)))
    starts = [round(index * (length - tile_size) / step_count) for index in range(step_count + 1)]
    cores = pairwise([-math.inf, *((a + tile_size + b) / 2 for a, b in pairwise(starts)), math.inf])
    return [TileSpan(s, s + tile_size, *core) for s, core in zip(starts, cores, strict=True)]


def resize_long_side(image: Tensor, long_side: int) -> Tensor:
    """Resize a (3, H, W) image, keeping its aspect ratio."""
    width, height = fit_size(get_image_size(image), long_side)
    return resize(image, [height, width])


def detect_in_tiles(
    detect: DetectFunction,
    image: Tensor,
    tile_size: int,
    nms: Callable[[PredictionBatch], PredictionBatch],
) -> BoxPredictions:
    """Run `detect` on tiles of a (3, H, W) image, and merge all tiles and passes with `nms`."""
    size, results = get_image_size(image), []
    for long_side, min_size, max_size in list_passes(max(size), tile_size):
        image = resize_long_side(image, long_side)
        predictions = _run_pass(detect, image, tile_size)
        boxes = rescale_boxes(predictions.boxes, get_image_size(image), size)
        box_sizes = compute_box_sizes(boxes).amax(1)
        is_in_range = (box_sizes >= min_size) & (box_sizes <= max_size)
        results.append(predictions._replace(boxes=boxes).select(is_in_range))
    return nms(PredictionBatch.from_predictions([BoxPredictions.concatenate(results)])).to_list()[0]


def _run_pass(detect: DetectFunction, image: Tensor, tile_size: int) -> BoxPredictions:
    tiles = product(*(compute_tile_spans(length, tile_size) for length in get_image_size(image)))
    results: list[BoxPredictions] = []
    for batch in batched(tiles, _TILE_BATCH_SIZE, strict=False):
        crops = [image[:, y.start : y.end, x.start : x.end] for x, y in batch]
        results += map(_select_core_boxes, detect(crops), batch, strict=True)
    return BoxPredictions.concatenate(results)


def _select_core_boxes(predictions: BoxPredictions, tile: Sequence[TileSpan]) -> BoxPredictions:
    """Return the complete boxes whose centres lie in the tile's core, in image coordinates."""
    starts, ends, core_starts, core_ends = predictions.boxes.new_tensor(tile).T
    boxes = predictions.boxes + starts.repeat(2)
    centres = compute_box_centres(boxes)
    is_kept = (centres > core_starts - _CENTRE_TOLERANCE) & (
        centres < core_ends + _CENTRE_TOLERANCE
    )
    # A core is unbounded at the image's border, where a box may touch the tile's edge.
    is_kept &= core_starts.isinf() | (boxes[:, :2] > starts + _EDGE_MARGIN)
    is_kept &= core_ends.isinf() | (boxes[:, 2:] < ends - _EDGE_MARGIN)
    return predictions._replace(boxes=boxes).select(is_kept.all(1))
