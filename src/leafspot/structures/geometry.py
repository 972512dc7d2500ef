"""The exact extent of an object, as a polygon or a run-length encoded mask.

Coordinates are continuous: pixel (x, y) spans x to x + 1 and y to y + 1. Sizes are (width,
height). Both types are immutable, and neither keeps a dense array.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from leafspot.errors import DataError
from leafspot.images.conversion import Size
from leafspot.images.decoding import MAX_PIXELS

# pycocotools checks no input, and allocates 80 bytes for each pixel of a perimeter.
_MAX_PERIMETER = 4_000_000
_MAX_RING_COUNT = 10_000

type Box = tuple[float, ...]  # x1, y1, x2, y2
type Geometry = Polygon | RunLengthMask


class Polygon:
    """The union of one or more rings, rasterised as pycocotools does.

    Each ring is filled by the even-odd rule. So it may cross itself, and it has a hole where it
    runs to an inner outline, around it, and back along the same line.

    Args:
        rings: The vertices of each ring, as (x, y) pairs or as a flat list of coordinates.

    Attributes:
        rings: A float64 array (vertex_count, 2) for each ring.

    Raises:
        DataError: A coordinate is not finite, or the polygon is over a size limit.

    Examples:
        >>> triangle = leafspot.Polygon([[(10, 10), (50, 10), (10, 30)]])
        >>> triangle.box, triangle.to_mask((64, 48)).area
        ((10.0, 10.0, 50.0, 30.0), 400)
    """

    __slots__ = ("rings",)

    def __init__(self, rings: Iterable[Any]) -> None:
        self.rings = [np.array(ring, np.float64).reshape(-1, 2) for ring in rings]
        if not (
            len(self.rings) <= _MAX_RING_COUNT
            and all(abs(ring).max(initial=0) <= _MAX_PERIMETER for ring in self.rings)
            and sum(abs(ring[1:] - ring[:-1]).sum() for ring in self.rings) <= _MAX_PERIMETER
        ):
            raise DataError(
                f"has a polygon that is not finite, or over the limit of {_MAX_RING_COUNT:,} rings "
                f"or of {_MAX_PERIMETER:,} pixels in position or perimeter. Draw it again."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polygon) and self.to_coco() == other.to_coco()

    def __hash__(self) -> int:
        return hash(tuple(map(len, self.rings)))

    @property
    def box(self) -> Box:
        """The `xyxy` box around the vertices."""
        vertices = np.concatenate(self.rings)
        return (*vertices.min(0).tolist(), *vertices.max(0).tolist())

    def to_coco(self) -> list[list[float]]:
        """Return the value of a COCO annotation's `segmentation`."""
        return [ring.ravel().tolist() for ring in self.rings]

    def clip_rings(self, size: Size) -> Polygon:
        """Return the region inside an image of `size`, without rings of under three vertices."""
        if all(len(r) > 2 and r.min() >= 0 and (r <= size).all() for r in self.rings):
            return self
        rings = (_clip_ring(ring, size) for ring in self.rings if len(ring) > 2)
        return Polygon(ring for ring in rings if len(ring) > 2)

    def to_mask(self, size: Size) -> RunLengthMask:
        """Return the pixels that the polygon covers in an image of `size`."""
        empty_mask = RunLengthMask(size, [size[0] * size[1]])  # also checks `size`
        rings = self.clip_rings(size).to_coco()
        return _merge_rles(coco_mask.frPyObjects(rings, size[1], size[0])) if rings else empty_mask

    def draw_mask(self, canvas: np.ndarray, size: Size) -> None:
        """Set the covered pixels of a bool (H, W) `canvas` that spans an image of `size`."""
        canvas_size = canvas.shape[1], canvas.shape[0]
        scaled = Polygon(ring * np.divide(canvas_size, size) for ring in self.rings)
        scaled.to_mask(canvas_size).draw_mask(canvas, canvas_size)


class RunLengthMask:
    """A binary mask of a whole photo in COCO's run-length encoding (RLE).

    Args:
        size: The photo's (width, height). COCO files store the two in the opposite order.
        counts: The lengths of alternate background and foreground runs, column by column, or
            COCO's compressed string of them.

    Raises:
        DataError: `size` is over the limit for a photo.
        ValueError: `counts` do not add up to `size`.

    Examples:
        >>> mask = leafspot.RunLengthMask.from_crop(torch.ones(2, 3), (10, 20), (64, 48))
        >>> mask.box, mask.area
        ((10, 20, 13, 22), 6)
    """

    __slots__ = ("counts", "size")

    def __init__(self, size: Size, counts: Sequence[int] | np.ndarray | str) -> None:
        width, height = self.size = int(size[0]), int(size[1])
        if (pixel_count := width * height) > MAX_PIXELS:
            raise DataError(
                f"has a mask of {width} x {height}, over the limit of {MAX_PIXELS:,} pixels."
            )
        runs = _decompress_counts(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        if min(self.size) < 1 or runs.min() < 0 or runs.sum(dtype=float) != pixel_count:
            raise ValueError(f"the counts of its mask do not add up to {width} x {height}")
        # Remove empty runs, on which pycocotools' merge stops early or overflows its buffer.
        ends, repeats = np.unique_counts(runs.cumsum())
        transitions = ends[:-1][repeats[:-1] % 2 == 1]
        self.counts = np.diff(transitions, prepend=0, append=pixel_count).astype(np.uint32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunLengthMask) and self.to_coco() == other.to_coco()

    def __hash__(self) -> int:
        return hash(self.counts.tobytes())

    @classmethod
    def from_crop(cls, crop: Any, origin: Sequence[int], size: Size) -> RunLengthMask:
        """Encode the non-zero pixels of an (H, W) `crop` whose top left corner is at `origin`.

        Pixels outside the photo's `size` are discarded.
        """
        (x, y), (width, height) = origin, size
        inside = np.asarray(crop, bool)[max(-y, 0) : max(height - y, 0)]
        inside = inside[:, max(-x, 0) : max(width - x, 0)]
        columns, rows = np.diff(inside.T, prepend=False, append=False).nonzero()
        transitions = (columns + max(x, 0)) * height + rows + max(y, 0)
        return cls(size, np.diff(transitions, prepend=0, append=width * height))

    @property
    def box(self) -> tuple[int, ...]:
        """The `xyxy` box around the foreground."""
        x, y, width, height = map(int, coco_mask.toBbox(self.to_coco()))
        return x, y, x + width, y + height

    @property
    def area(self) -> int:
        """The number of foreground pixels."""
        return int(self.counts[1::2].sum())

    def to_coco(self) -> dict[str, Any]:
        """Return the value of a COCO annotation's `segmentation`, compressed."""
        rle = {"size": list(self.size[::-1]), "counts": self.counts.tolist()}
        return rle | {"counts": coco_mask.frPyObjects(rle, *self.size[::-1])["counts"].decode()}

    def to_mask(self, size: Size) -> RunLengthMask:
        """Return this mask, so that callers need not distinguish it from a `Polygon`."""
        return self

    def decode_crop(self) -> np.ndarray:
        """Return the bool (H, W) pixels inside `box`."""
        (x1, y1, x2, y2), height = self.box, self.size[1]
        ends = self.counts.cumsum(dtype=np.int64).clip(x1 * height, x2 * height)
        values = np.arange(len(ends)) % 2 == 1
        columns = values.repeat(np.diff(ends, prepend=x1 * height)).reshape(-1, height)
        return columns[:, y1:y2].T

    def draw_mask(self, canvas: np.ndarray, size: Size) -> None:
        """Set the foreground in a bool (H, W) `canvas` that spans an image of `size`.

        Each canvas pixel takes the value under its centre.
        """
        x1, y1, x2, y2 = self.box
        rows, columns = (
            np.arange(1, 2 * canvas_length, 2) * length // (2 * canvas_length)
            for canvas_length, length in zip(canvas.shape, size[::-1], strict=True)
        )
        y_range = slice(*rows.searchsorted([y1, y2]))
        x_range = slice(*columns.searchsorted([x1, x2]))
        sampled_rows = self.decode_crop()[rows[y_range] - y1]
        canvas[y_range, x_range] |= sampled_rows[:, columns[x_range] - x1]


def make_rectangle(box: Box) -> Polygon:
    x1, y1, x2, y2 = box
    return Polygon([(x1, y1, x2, y1, x2, y2, x1, y2)])


def merge_masks(
    geometries: Iterable[Geometry], size: Size, intersect: bool = False
) -> RunLengthMask:
    """Return the union, or the intersection, of `geometries` in an image of `size`."""
    return _merge_rles([geometry.to_mask(size).to_coco() for geometry in geometries], intersect)


def _merge_rles(rles: list[Any], intersect: bool = False) -> RunLengthMask:
    merged = coco_mask.merge(rles, intersect)
    return RunLengthMask(merged["size"][::-1], merged["counts"].decode())


def _decompress_counts(text: str) -> np.ndarray:
    """Decode COCO's string, which pycocotools can only expand to a dense mask, unchecked.

    A number is little-endian groups of five bits, signed, with a sixth bit on all but the last.
    From the fourth on, each is the difference from the run before last.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends] & 16) << (shifts[ends] + 1)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _clip_ring(ring: np.ndarray, size: Size) -> np.ndarray:
    """Clip by Sutherland-Hodgman. Clamping the vertices would move the edges inside the image."""
    for axis, sign, limit in ((0, -1, 0), (1, -1, 0), (0, 1, size[0]), (1, 1, size[1])):
        successors = np.roll(ring, -1, axis=0)
        excess, next_excess = sign * ring[:, axis] - limit, sign * successors[:, axis] - limit
        crosses = excess * next_excess < 0
        fractions = excess / np.where(crosses, excess - next_excess, 1)
        candidates = np.stack([ring, ring + fractions[:, None] * (successors - ring)], axis=1)
        ring = candidates[np.stack([excess <= 0, crosses], axis=1)]
    return ring.clip(0, size)
