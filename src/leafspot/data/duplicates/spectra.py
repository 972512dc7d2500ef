"""Match photos to the whole-image cosine spectra that format-1 files store as fingerprints."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.fft import dct
from scipy.spatial import KDTree

from leafspot._utils.parallel import read_all, track_progress
from leafspot.images.decoding import open_photo

_THUMBNAIL_SIZE = 32
_BAND = 12  # the cosine frequencies kept along each axis
_SEARCH_AXES = 12  # few enough for a tree to search in logarithmic time
_NEIGHBOUR_COUNT = 6
_MAX_DISTANCE = 0.7  # in grey levels


def match_spectra(paths: Sequence[Path], reference_spectra: np.ndarray) -> np.ndarray:
    """Return whether each photo has one of the `reference_spectra`."""
    if not len(paths) or not len(reference_spectra):
        return np.zeros(len(paths), dtype=bool)
    results = track_progress(read_all(_compute_spectrum, paths), len(paths), "Checking photos")
    spectra, references = np.array(list(results), np.float32), reference_spectra.astype(np.float32)
    tree = KDTree(references[:, :_SEARCH_AXES])
    nearest = tree.query(spectra[:, :_SEARCH_AXES], _NEIGHBOUR_COUNT)[1].clip(max=tree.n - 1)
    distances = np.linalg.norm(spectra[:, None] - references[nearest], axis=2)
    detail = np.linalg.norm(spectra[:, 1:-2], axis=1)  # without the mean and the tint
    return distances.min(1) <= np.minimum(0.02 + 0.04 * detail, _MAX_DISTANCE)


def _compute_spectrum(path: Path) -> np.ndarray:
    """Flips change only the signs of cosine coefficients, and a quarter turn swaps their axes."""
    with open_photo(path) as decoder:
        pixels = decoder.decode((4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE))
    cosines = dct(np.eye(_THUMBNAIL_SIZE, dtype=np.float32), axis=0, norm="ortho")
    basis = cosines[:_BAND] / _THUMBNAIL_SIZE**0.5
    red, green, blue = np.asarray(Image.fromarray(pixels).reduce(4), np.float32).transpose(2, 0, 1)
    grey = red * 0.299 + green * 0.587 + blue * 0.114
    power = np.abs(basis @ grey @ basis.T)
    u, v = np.triu_indices(_BAND)
    order = np.argsort(u + v, kind="stable")
    u, v = u[order], v[order]
    sums = (power[u, v] + power[v, u]) / np.where(u == v, 2, 2**0.5)
    differences = np.abs(power[u, v] - power[v, u])[u != v] / 2**0.5
    tint = [(channel.mean() - grey.mean()) / 4 for channel in (red, blue)]
    return np.concatenate([sums, differences, tint]).astype(np.float16)
