"""Decode mask files in grey values, palette indices or colours, and check their meaning."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps
from scipy.cluster.vq import vq
from scipy.ndimage import binary_opening, distance_transform_edt

from leafspot.errors import DataError
from leafspot.images.conversion import Pixels
from leafspot.images.decoding import load_pixels, open_photo

type MaskValue = int | tuple[int, int, int]

_MAX_VALUE_COUNT = 16  # more are the blur of JPEG or of a soft brush, not classes
_BLUR_TOLERANCE = 48  # in a blurred mask, colours this close in each channel are equal
_MIN_COLOUR_FRACTION = 1e-3  # of the pixels
_MAX_BORDER_FRACTION = 0.98
_MIN_LEAF_GREENNESS = 0.04
_GREENNESS_MARGIN = 0.4  # times the masked fraction: a large region is likelier a pale leaf


def parse_lesion_values(lesion: MaskValue | Sequence[MaskValue] | None) -> list[MaskValue]:
    """Return a list of values. YAML has no tuples, so three large numbers are one colour."""
    if lesion is None:
        return list(range(2, _MAX_VALUE_COUNT))
    values: list[Any] = [lesion] if isinstance(lesion, int) else list(lesion)
    is_triple = len(values) == 3 and all(isinstance(value, int) for value in values)
    return [tuple(values)] if is_triple and max(values) >= _MAX_VALUE_COUNT else values


def read_label_map(
    path: Path, background: MaskValue | None, lesions: Sequence[MaskValue]
) -> np.ndarray:
    """Return uint8 (H, W): 0 for background, 1 for healthy leaf and 2 for lesions."""
    with open_photo(path) as decoder:
        image = ImageOps.exif_transpose(decoder.image)
    find_pixels = _make_pixel_finder(image, background, lesions)
    is_background = (
        np.zeros(image.size[::-1], bool) if background is None else find_pixels(background)
    )
    is_transparent = np.zeros_like(is_background)
    if image.mode in ("RGBA", "LA"):
        is_transparent = np.asarray(image.getchannel("A")) < 128
        if background is not None and is_transparent.mean() > _MIN_COLOUR_FRACTION:
            is_background = is_transparent  # painted on an empty layer, in whatever colour
    is_lesion = (
        np.logical_or.reduce([find_pixels(lesion) for lesion in lesions])
        & ~is_background
        & ~is_transparent
    )
    return (~is_background).astype(np.uint8) + is_lesion


def find_label_map_error(masks: Sequence[np.ndarray], has_background: bool) -> str | None:
    """Return a message if these label maps, sampled from a dataset, are implausible."""
    borders = [np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]) for mask in masks]
    if has_background and all(np.mean(border > 0) > _MAX_BORDER_FRACTION for border in borders):
        return (
            "has no background around the leaf. Give its value or colour, as in background=255, "
            "or background=None if leaves fill the photos."
        )
    if not any((mask == 1).any() for mask in masks):
        return (
            "shows no healthy leaf. Check background= and lesion=; if the masks mark only lesions "
            "and leaves fill the photos, pass background=None."
        )
    return None


def are_lesions_only(masks: Sequence[np.ndarray], photos: Sequence[Path]) -> bool:
    """Return whether most of these label maps cover lesions where they should cover the leaf."""
    votes = []
    for mask, photo in zip(masks, photos, strict=True):
        with suppress(DataError):  # the catalog reports unreadable photos
            pixels, _ = load_pixels(photo, long_side=512, enlarge=False)
            resized_mask = cv2.resize(
                mask, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
            if resized_mask.any():
                votes.append(_is_greener_outside(resized_mask > 0, pixels))
    return 2 * sum(votes) > len(votes)


def _is_greener_outside(foreground: np.ndarray, pixels: Pixels) -> bool:
    border = (cv2.dilate(foreground.view(np.uint8), np.ones((9, 9), np.uint8)) > 0) & ~foreground
    if not border.any():
        return False
    red, green, blue = pixels.astype(np.float32).transpose(2, 0, 1)
    greenness = np.minimum(2 * green - red - blue, 2 * (green - blue)) / (red + green + blue + 25)
    outside, inside = np.median(greenness[border]), np.median(greenness[foreground])
    return bool(outside > max(_MIN_LEAF_GREENNESS, inside + _GREENNESS_MARGIN * foreground.mean()))


def _make_pixel_finder(
    image: Image.Image, background: MaskValue | None, lesions: Sequence[MaskValue]
) -> Callable[[MaskValue], np.ndarray]:
    """Return a function from a value to the bool (H, W) mask of its pixels."""
    if image.mode[0] in "IF":
        return lambda value: np.asarray(image) == (value if isinstance(value, int) else -1)
    rgb = image.convert("RGB")
    if image.mode != "P" and rgb.getcolors(_MAX_VALUE_COUNT) is None:  # it is blurred
        rgb = _quantise_colours(rgb, [*([] if background is None else [background]), *lesions])
    pixels = np.asarray(rgb)

    def find_pixels(value: MaskValue) -> np.ndarray:
        if image.mode == "P" and isinstance(value, int):
            return np.asarray(image) == value
        return cv2.inRange(pixels, *[np.array(_to_rgb(value))] * 2) > 0

    return find_pixels


def _quantise_colours(rgb: Image.Image, declared: Sequence[MaskValue]) -> Image.Image:
    """Map each pixel to the nearest of the declared and the frequent colours."""
    area = rgb.width * rgb.height
    colour_counts: list[Any] = sorted(rgb.getcolors(area) or (), reverse=True)
    palette: list[Any] = []
    for colour in [
        *map(_to_rgb, declared),
        *(c for n, c in colour_counts if n > _MIN_COLOUR_FRACTION * area),
    ]:
        if all(np.abs(np.subtract(colour, other)).max() > _BLUR_TOLERANCE for other in palette):
            palette.append(colour)
    pixels, colours = np.asarray(rgb, np.float32), np.array(palette, np.float32)
    nearest = vq(pixels.reshape(-1, 3), colours)[0].reshape(pixels.shape[:2])
    # The edge between two colours passes through those that lie between them, in a thin line.
    is_thin = ~np.logical_or.reduce([binary_opening(nearest == n) for n in range(len(palette))])
    if not is_thin.all():
        nearest = nearest[tuple(distance_transform_edt(is_thin, None, False, True))]
    return Image.fromarray(colours.astype(np.uint8)[nearest])


def _to_rgb(value: MaskValue) -> tuple[int, ...]:
    return (value,) * 3 if isinstance(value, int) else tuple(value)
