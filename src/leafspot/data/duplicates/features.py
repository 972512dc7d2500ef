"""Binary local features of a photo, for the duplicate search.

Coordinates run from -1 to 1 across an image, whatever its aspect ratio. A frame is a 3 × 3 affine
matrix that maps the square [-1, 1]² to a patch. A descriptor holds the signs of a patch's lowest
cosine coefficients, which brightness and contrast do not change.
"""

import hashlib
import itertools

import cv2
import numpy as np
from scipy.fft import dct

from leafspot.images.conversion import Pixels
from leafspot.images.fingerprints import GRID_SIZE, make_record_dtype

THUMBNAIL_AREA = 208**2
_KEYPOINT_COUNT = 160
FEATURES_DTYPE = make_record_dtype(_KEYPOINT_COUNT)
CELL_BIT_COUNT = 32

_PATCH_SIZE = 16
_PATCH_RADIUS = 6  # in units of the keypoint's sigma
_SIGMAS = 1.3 * 2 ** (np.arange(5) / 3)  # three levels an octave, and a neighbour at each end
_EDGE_PENALTY = 0.08  # peaks along a straight edge are aliasing, and move when it is rotated
_CLIPPED_LEVEL = 235  # a brighter cell may have lost the detail that a darker copy shows
_FRAME_SCALE = 127  # frames are stored as int8
_PADDING_TOLERANCE = 3  # grey levels
_BORDER_FRACTION = 0.025  # of an image's side: resampling and JPEG smear the padding's boundary
_MIN_FLAT_FRACTION = 0.7  # of padding has one grey level; a real background has a gradient
_SMALL_FRACTION = 0.1  # of an image: JPEG ringing fills any smaller padded corner
_MIN_CONTENT_FRACTION = 1 / 3  # any less is a leaf on a plain background, not a padded photo


def _get_centres(count: int) -> np.ndarray:
    return (np.arange(count, dtype=np.float32) * 2 + 1) / count - 1


_X, _Y = (axis.ravel() for axis in np.meshgrid(*[_get_centres(_PATCH_SIZE)] * 2))
_PATCH_POINTS = np.stack([_X, _Y, np.ones_like(_X)])
_TENSOR_WINDOW = np.exp(-(_X**2 + _Y**2) / 0.32)


def _make_basis() -> np.ndarray:
    """Return 64 windowed, zero-mean cosines as columns, by rising frequency, and whitened."""
    cosines = dct(np.eye(_PATCH_SIZE), axis=0, norm="ortho")
    frequencies = sorted(np.ndindex(cosines.shape), key=lambda f: f[0] ** 2 + f[1] ** 2)[1:65]
    window = np.exp(-(_X**2 + _Y**2))
    rows = np.array([np.kron(cosines[v], cosines[u]) * np.hypot(u, v) for v, u in frequencies])
    rows -= (rows @ window / window.sum())[:, None]
    return (rows * window).T.astype(np.float32)


_BASIS = _make_basis()
CELL_FRAMES = np.diag([1 - 2 * _BORDER_FRACTION] * 2 + [1]) @ np.array(
    [
        [[1 / GRID_SIZE, 0, x], [0, 1 / GRID_SIZE, y], [0, 0, 1]]
        for y, x in itertools.product(_get_centres(GRID_SIZE), repeat=2)
    ]
)
POSE_FRAMES = np.array(  # the flips and quarter turns of a whole image, the identity first
    [
        np.diag([x, y, 1.0])[rows]
        for rows, x, y in itertools.product(([0, 1, 2], [1, 0, 2]), (1, -1), (1, -1))
    ]
)


class PatchSampler:
    """Samples patches of a grey image without aliasing, and knows which part of it is padding."""

    def __init__(self, grey: np.ndarray) -> None:
        height, width = grey.shape
        self.to_pixels = np.array(
            [[width / 2, 0, width / 2 - 0.5], [0, height / 2, height / 2 - 0.5], [0, 0, 1]]
        )
        self.content_mask = _find_content_mask(grey)
        self.pyramid: list[np.ndarray] = [grey.astype(np.float32)]
        while min(self.pyramid[-1].shape) >= _PATCH_SIZE:
            self.pyramid.append(cv2.pyrDown(self.pyramid[-1]))

    def sample_patches(self, frames: np.ndarray) -> np.ndarray:
        """Return one flattened patch for each frame."""
        frames = (self.to_pixels @ frames).astype(np.float32)
        areas = np.abs(frames[:, 0, 0] * frames[:, 1, 1] - frames[:, 0, 1] * frames[:, 1, 0])
        steps = areas**0.5 * 2 / _PATCH_SIZE
        levels = np.log2(steps.clip(1, 2 ** (len(self.pyramid) - 1))).round().astype(int)
        patches = np.empty((len(frames), _PATCH_SIZE**2), np.float32)
        for level in set(levels.tolist()):
            x, y = (frames[levels == level, axis] / 2**level @ _PATCH_POINTS for axis in (0, 1))
            patches[levels == level] = cv2.remap(
                self.pyramid[level], x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
            )
        return patches

    def compute_coefficients(self, frames: np.ndarray) -> np.ndarray:
        return self.sample_patches(frames) @ _BASIS

    def compute_coverage(self, frames: np.ndarray) -> np.ndarray:
        """Return the fraction of each patch that lies inside the image and outside its padding."""
        points = _PATCH_POINTS.reshape(3, _PATCH_SIZE, _PATCH_SIZE)[:, ::5, ::5].reshape(3, -1)
        x, y, _ = ((self.to_pixels @ frames).swapaxes(0, 1) @ points).astype(np.float32)
        return cv2.remap(self.content_mask, x, y, cv2.INTER_NEAREST).mean(1)


def extract_features(pixels: Pixels) -> tuple[np.void, bytes]:
    """Return a `FEATURES_DTYPE` record of an RGB thumbnail, and the thumbnail as a grey JPEG."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    sampler, features = PatchSampler(grey), np.zeros(1, FEATURES_DTYPE)[0]
    features["checksum"] = int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8])
    cells = _pack_signs(sampler.compute_coefficients(CELL_FRAMES)[:, :CELL_BIT_COUNT])
    is_clipped = sampler.sample_patches(CELL_FRAMES).mean(1) > _CLIPPED_LEVEL
    features["cells"] = cells * ((sampler.compute_coverage(CELL_FRAMES) == 1) & ~is_clipped)
    features["poses"] = _pack_signs(sampler.compute_coefficients(POSE_FRAMES))
    if len(frames := _detect_keypoints(sampler)):
        frames = _normalise_frames(sampler, frames)
        keypoints = features["keypoints"][: len(frames)]
        keypoints["descriptor"] = _pack_signs(sampler.compute_coefficients(frames))
        keypoints["frame"] = (frames[:, :2].clip(-1, 1) * _FRAME_SCALE).round()
    return features, cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


def decode_thumbnail(thumbnail: bytes) -> PatchSampler:
    grey = cv2.imdecode(np.frombuffer(thumbnail, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert grey is not None
    return PatchSampler(grey)


def decode_frames(keypoints: np.ndarray) -> np.ndarray:
    frames = np.tile(np.eye(3), (len(keypoints), 1, 1))
    frames[:, :2] = keypoints["frame"] / _FRAME_SCALE
    return frames


def _pack_signs(coefficients: np.ndarray) -> np.ndarray:
    # The offset keeps rounding error from setting the bits of a constant patch.
    packed = np.packbits(coefficients > 0.01, axis=1)
    return packed.view(f"<u{packed.shape[1]}")[:, 0]


def _find_content_mask(grey: np.ndarray) -> np.ndarray:
    """Return 0 for the uniform padding that letterboxing and rotation add, and 1 elsewhere."""
    height, width = grey.shape
    mask = np.ones_like(grey)
    flags = cv2.FLOODFILL_MASK_ONLY | cv2.FLOODFILL_FIXED_RANGE | 4
    grey = cv2.medianBlur(grey, 5)  # removes JPEG ringing
    is_rotated = np.ptp(grey[[0, 0, -1, -1], [0, -1, 0, -1]]) <= 2 * _PADDING_TOLERANCE
    for x, y in itertools.product((0, width - 1), (0, height - 1)):
        flooded = np.zeros((height + 2, width + 2), np.uint8)
        cv2.floodFill(grey, flooded, (x, y), 0, _PADDING_TOLERANCE, _PADDING_TOLERANCE, flags)
        region = flooded[1:-1, 1:-1] > 0
        counts = np.bincount(grey[region].astype(np.uint8))
        is_small = is_rotated and counts.sum() < _SMALL_FRACTION * grey.size
        if is_small or counts.max() > _MIN_FLAT_FRACTION * counts.sum():
            mask[region] = 0
    if mask.mean() < _MIN_CONTENT_FRACTION:
        mask[:] = 1
    kernel = np.ones([2 * int(length * _BORDER_FRACTION) + 1 for length in grey.shape], np.uint8)
    return cv2.erode(mask, kernel, borderValue=0)


def _detect_keypoints(sampler: PatchSampler) -> np.ndarray:
    """Return frames at the strongest scale-space extrema of the Hessian's determinant.

    Unlike SIFT's detector this has no contrast threshold, so a smooth leaf has keypoints too.
    """
    image = cv2.GaussianBlur(sampler.pyramid[0], (0, 0), 1.2)
    octaves = [np.zeros((0, 4))]
    while min(image.shape) >= 10:
        levels = [image]
        for increment in np.diff(_SIGMAS**2) ** 0.5:
            levels.append(cv2.GaussianBlur(levels[-1], (0, 0), increment))
        responses = np.stack([*map(_compute_response, levels, _SIGMAS.tolist(), strict=True)])
        level, y, x, response = _find_peaks(responses)
        geometry = np.stack([x, y, _SIGMAS[0] * 2 ** (level / 3)], axis=1) * 2 ** (len(octaves) - 1)
        octaves.append(np.column_stack([geometry, response]))
        image = levels[3][::2, ::2].copy()
    x, y, sigma, response = np.concatenate(octaves).T
    frames = np.tile(np.eye(3), (len(x), 1, 1))
    frames[:, 0, 2], frames[:, 1, 2] = x, y
    frames[:, 0, 0] = frames[:, 1, 1] = sigma * _PATCH_RADIUS
    frames = np.linalg.inv(sampler.to_pixels) @ frames
    if not len(frames):
        return frames
    # Large keypoints survive shrinking; those on the boundary do not survive cropping.
    priority = response**0.5 * sigma**0.8 * sampler.compute_coverage(frames * [0.7, 0.7, 1]) ** 6
    # Each tile's later keypoints count for less, so that a crop of any part retains some.
    tiles = np.floor(frames[:, :2, 2] * 2) @ [1, 4]
    order = np.lexsort([-priority, tiles])
    ranks = np.arange(len(order)) - tiles[order].searchsorted(tiles[order])
    priority[order] /= (1 + ranks) ** 2
    return frames[np.argsort(-priority, kind="stable")[:_KEYPOINT_COUNT]]


def _compute_response(image: np.ndarray, sigma: float) -> np.ndarray:
    xx, yy, xy = (cv2.Sobel(image, -1, dx, dy) for dx, dy in ((2, 0), (0, 2), (1, 1)))
    return (np.abs(xx * yy - xy * xy) - _EDGE_PENALTY * (xx + yy) ** 2) * (sigma**4 / 16)


def _find_peaks(volume: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the three interpolated coordinates, and the value, of each interior local maximum."""
    dilated = np.stack([cv2.dilate(plane, np.ones((3, 3), np.uint8)) for plane in volume])
    neighbouring_levels = [dilated[:-2], dilated[1:-1], dilated[2:]]
    maximum: np.ndarray = np.maximum.reduce(neighbouring_levels, initial=0.01)
    is_peak = (volume[1:-1] >= maximum)[:, 1:-1, 1:-1]
    peaks = np.array(np.unravel_index(np.flatnonzero(is_peak), is_peak.shape)) + 1
    values, coordinates = volume[*peaks], []
    for axis, step in enumerate(np.eye(3, dtype=int)[..., None]):
        before, after = volume[*(peaks - step)], volume[*(peaks + step)]
        offset = (after - before) / (2 * (2 * values - before - after) + 1e-6)
        coordinates.append(peaks[axis] + offset)
    return *coordinates, values


def _normalise_frames(sampler: PatchSampler, frames: np.ndarray) -> np.ndarray:
    """Orient each frame by its patch, so that rotated and flipped copies have equal descriptors.

    The structure tensor gives the axes, and undoes part of a stretch. The signs of the two lowest
    coefficients then fix the direction of each axis.
    """
    patches = sampler.sample_patches(frames).reshape(-1, _PATCH_SIZE, _PATCH_SIZE)
    dy, dx = (gradient.reshape(len(frames), -1) for gradient in np.gradient(patches, axis=(1, 2)))
    xx, xy, yy = (product @ _TENSOR_WINDOW for product in (dx * dx, dx * dy, dy * dy))
    angle = np.arctan2(2 * xy, xx - yy) / 2
    coherence = (np.hypot(xx - yy, 2 * xy) / (xx + yy + 1e-6)).clip(0, 0.93)
    stretch = ((1 + coherence) / (1 - coherence)) ** 0.1
    cos, sin = np.cos(angle), np.sin(angle)
    axes = np.stack([cos / stretch, -sin * stretch, sin / stretch, cos * stretch], axis=1)
    frames[:, :2, :2] = frames[:, :2, :2] @ axes.reshape(-1, 2, 2)
    signs = np.where(sampler.compute_coefficients(frames)[:, None, :2] > 0, 1, -1)
    frames[:, :2, :2] *= signs
    return frames
