"""Drawing of boxes, masks, captions and heat maps on images.

Each function returns the result. Boxes, captions and legends are drawn in place.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import product

import cv2
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from leafspot._utils.text import escape_control_characters
from leafspot.images.conversion import Size
from leafspot.images.decoding import Photo, load_pixels

# Distinguishable with colour blindness, and from the green of leaves.
_COLOURS = ("#f0e442", "#56b4e9", "#ff6ec7", "#ffffff", "#e69f00", "#00e5d0", "#b8a1ff", "#ff5030")
_PALETTE_SIZE = 1000
_LEGIBLE_FONT_SIZE = 9


def load_thumbnail(photo: Photo, long_side: int) -> Image.Image:
    """Return `photo`, reduced if its width or height exceeds `long_side`."""
    return Image.fromarray(load_pixels(photo, long_side, enlarge=False)[0])


def draw_boxes(
    image: Image.Image,
    size: Size,
    boxes: Tensor,
    labels: Tensor | None = None,
    names: Sequence[str] = (),
) -> Image.Image:
    """Draw `boxes`, in the coordinates of `size`, and one legend: captions would hide lesions."""
    boxes = boxes * boxes.new_tensor([image.width / size[0], image.height / size[1]] * 2)
    draw = ImageDraw.Draw(image)
    label_list = [0] * len(boxes) if labels is None else labels.tolist()
    for (x1, y1, x2, y2), label in zip(boxes.tolist(), label_list, strict=True):
        draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="black")  # for light backgrounds
        draw.rectangle((x1, y1, x2, y2), None, get_label_colour(label), _get_line_width(image))
    counts = sorted(Counter(label_list).items())
    legend = [(f"{names[i]}: {count}", get_label_colour(i)) for i, count in counts if names]
    return draw_legend(image, legend) if legend else image


def draw_caption(image: Image.Image, text: str) -> Image.Image:
    return draw_legend(image, [(text, "white")])


def draw_legend(image: Image.Image, entries: Sequence[tuple[str, str]]) -> Image.Image:
    """Write each (text, colour) in full: wrapped to the width, and shrunk to fit the height."""
    entries = [(escape_control_characters(text), fill) for text, fill in entries]
    font_path = find_font("".join(text for text, _ in entries))
    for font_size in range(max(max(image.size) // 40, 12), 1, -1):
        font, line_height = ImageFont.truetype(font_path, font_size), math.ceil(font_size * 1.3)
        lines = [
            (line, fill)
            for text, fill in entries
            for line in _wrap_text(text, font, image.width - 8)
        ]
        max_height = image.height / (3 if font_size > _LEGIBLE_FONT_SIZE else 1)
        if len(lines) * line_height <= max_height:
            break
    draw = ImageDraw.Draw(image)
    for row, (line, fill) in enumerate(lines):
        top = row * line_height
        draw.rectangle((0, top, font.getlength(line) + 8, top + line_height), fill="black")
        draw.text((4, top + line_height / 2), line, fill=fill, font=font, anchor="lm")
    return image


def _wrap_text(text: str, font: ImageFont.FreeTypeFont, max_width: int) -> list[str]:
    lines, character_count = [text], len(text)
    while character_count > 1 and (width := max(map(font.getlength, lines))) > max_width:
        character_count = max(min(int(character_count * max_width / width), character_count - 1), 1)
        lines = textwrap.wrap(text, character_count) or [""]
    return lines


def draw_heatmap(image: Image.Image, heatmap: Tensor) -> Image.Image:
    """Return `image` blended with a coarse `heatmap` in [0, 1]."""
    from matplotlib import colormaps

    resized = Image.fromarray(heatmap.numpy()).resize(image.size, Image.Resampling.BICUBIC)
    overlay = colormaps["inferno"](np.asarray(resized).clip(0, 1), bytes=True)[..., :3]
    return Image.blend(image, Image.fromarray(overlay), 0.5)


def dim_background(image: Image.Image, mask: Tensor) -> Image.Image:
    """Return `image` darkened outside a bool `mask` of its size."""
    return Image.composite(image, image.point(lambda v: v * 2 // 5), Image.fromarray(mask.numpy()))


def draw_contours(image: Image.Image, label_map: Tensor) -> Image.Image:
    """Return `image` with the contours of a `label_map` of its size: 0, or 1 + a label."""
    pixels, values = np.array(image), label_map.numpy().astype(np.uint8)
    for label in np.flatnonzero(np.bincount(values.ravel())[1:]).tolist():
        mask = (values == label + 1).view(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        colour = ImageColor.getrgb(get_label_colour(label))
        cv2.drawContours(pixels, contours, -1, colour, _get_line_width(image))
    return Image.fromarray(pixels)


def make_image_grid(images: Sequence[Image.Image]) -> Image.Image:
    columns = min(4, len(images))
    width, height = (max(image.size[axis] for image in images) + 4 for axis in (0, 1))
    grid = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width + 2, index // columns * height + 2))
    return grid


def get_label_colour(label: int) -> str:
    return _COLOURS[label] if label < len(_COLOURS) else _extend_palette()[label % _PALETTE_SIZE]


@cache
def _extend_palette() -> list[str]:
    """Return `_COLOURS`, extended by farthest-point sampling in CIELAB."""
    rgb = np.array([*map(ImageColor.getrgb, _COLOURS), *product(range(0, 256, 15), repeat=3)])
    lab = cv2.cvtColor(rgb[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    lightness, redness, yellowness = lab.T
    is_bright = (lightness > 50) & (rgb.max(axis=1) > 200)  # legible on black and on lesions
    is_green = (redness < -10) & (yellowness > 5)
    distances = np.where(is_bright & ~is_green, np.inf, 0)
    palette = []
    for label in range(_PALETTE_SIZE):
        index = label if label < len(_COLOURS) else distances.argmax()
        palette.append("#{:02x}{:02x}{:02x}".format(*rgb[index]))
        distances = np.minimum(distances, np.linalg.norm(lab - lab[index], axis=1))
    return palette


def _get_line_width(image: Image.Image) -> int:
    return max(image.size) // 600 + 1


def find_font(text: str) -> str:
    """Return the path of Matplotlib's default font, or else of one that can render `text`."""
    return _find_font_with(frozenset(character for character in text if not character.isascii()))


@cache
def _find_font_with(characters: frozenset[str]) -> str:
    from matplotlib import font_manager

    default_font = font_manager.findfont("DejaVu Sans")
    # Matplotlib's list of fonts is cached, and would lack one that was installed for this purpose.
    system_fonts = (
        sorted(font_manager.findSystemFonts(), key=lambda p: ("Regular" not in p, p))
        if characters
        else []
    )
    for path in (default_font, *system_fonts):
        with suppress(OSError, RuntimeError):  # a bitmap font, or a corrupt one
            font = font_manager.get_font(path)
            if all(font.get_char_index(ord(character)) for character in characters):
                font_manager.fontManager.addfont(path)
                return str(path)
    return str(default_font)
