"""Convert any geometry to a single ring, for formats that hold nothing else."""

from functools import reduce
from itertools import batched

import cv2
import numpy as np
from scipy.spatial import KDTree

from leafspot.images.conversion import Size
from leafspot.structures.geometry import Geometry, Polygon, RunLengthMask


def convert_to_ring(geometry: Geometry, size: Size) -> np.ndarray:
    """Return the (vertex_count, 2) ring that covers the same pixels in an image of `size`."""
    if isinstance(geometry, Polygon):
        ring = join_rings(geometry.rings)
        # Where rings overlap, the even-odd rule would make a hole of their intersection.
        if len(geometry.rings) == 1 or Polygon([ring]).to_mask(size) == geometry.to_mask(size):
            return ring
    return join_rings(trace_contours(geometry.to_mask(size)))


def trace_contours(mask: RunLengthMask) -> list[np.ndarray]:
    """Return the outline of each component and hole, along the edges of the pixels."""
    # OpenCV passes through pixel centres. At twice the size, those round to pixel corners.
    enlarged = mask.decode_crop().repeat(2, axis=0).repeat(2, axis=1).view(np.uint8)
    contours, _ = cv2.findContours(enlarged, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    origin = mask.box[:2]
    rings = ((contour[:, 0] + 1) // 2 + origin for contour in contours)
    return [ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)] for ring in rings]


def join_rings(rings: list[np.ndarray]) -> np.ndarray:
    """Connect rings by bridges of zero width. Joining in pairs keeps the time near linear."""
    while len(rings) > 1:
        rings = [reduce(_bridge_rings, pair) for pair in batched(rings, 2, strict=False)]
    return rings[0]


def _bridge_rings(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    distances, nearest_indices = KDTree(first).query(second)
    j = distances.argmin()
    i = nearest_indices[j]
    return np.concatenate([first[: i + 1], second[j:], second[: j + 1], first[i:]])
