"""Synthetic leaves, for demos and tests. They say nothing about accuracy on real ones."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from leafspot._utils.files import write_files_atomically
from leafspot.data.formats.voc import encode_voc
from leafspot.errors import DataError
from leafspot.images.sources import list_files
from leafspot.structures import Annotation

_LESION_COLOURS = {  # of the border and the centre
    "blight": ((92, 66, 40), (178, 160, 128)),
    "rust": ((214, 168, 48), (176, 84, 24)),
}


def make_synthetic_leaves(
    folder: str | os.PathLike[str],
    count: int = 120,
    *,
    size: int = 256,
    spots: int = 8,
    spot_sides: tuple[float, float] = (9, 24),
    seed: int = 0,
) -> Path:
    """Draw leaves with two fictitious diseases, and write them as a VOC dataset.

    Args:
        folder: The output directory, which must be empty or absent.
        count: The number of photos. One in ten is healthy.
        size: The width and height of each photo, in pixels.
        spots: The mean number of small `rust` spots. `blight` patches are large and few.
        spot_sides: The minimum and maximum diameter of a spot, in pixels.
        seed: The same seed draws the same leaves.

    Returns:
        The output directory.

    Raises:
        DataError: If `folder` is not empty.

    Examples:
        >>> directory = leafspot.make_synthetic_leaves("leaves", 3, size=64)
        >>> sorted(path.name for path in directory.iterdir())
        ['Annotations', 'JPEGImages']
    """
    folder = Path(folder).expanduser()
    with write_files_atomically(folder) as staging_directory:
        if list_files(folder):
            raise DataError(f"{folder}: is not empty. Pass a new directory as folder.")
        for name in ("JPEGImages", "Annotations"):
            (staging_directory / name).mkdir()
        for index in range(count):
            rng, annotations = np.random.default_rng([seed, index]), []
            image, radii = _draw_leaf(size, rng)
            if index % 10 != 9:
                annotations = _draw_lesions(image, radii, spots, spot_sides, rng)
            path = staging_directory / "JPEGImages" / f"leaf_{index:04}.jpg"
            image.save(buffer := io.BytesIO(), "JPEG", quality=90)  # Pillow ignores a short write
            path.write_bytes(buffer.getvalue())
            xml = encode_voc(annotations, image.size, path.name)
            (staging_directory / "Annotations" / f"{path.stem}.xml").write_bytes(xml)
    return folder


def _make_texture(
    size: int, colour: np.ndarray, noise_std: float, rng: np.random.Generator
) -> Image.Image:
    grid = (
        colour + rng.normal(0, noise_std, (12, 12, 1)) + rng.normal(0, noise_std / 4, (12, 12, 3))
    )
    return Image.fromarray(grid.clip(0, 255).astype(np.uint8)).resize((size, size))


def _draw_leaf(size: int, rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Return an image of a leaf on soil, and the leaf's horizontal and vertical radius."""
    soil = _make_texture(size, rng.uniform(0.6, 1.3) * np.array([105, 95, 85]), 20, rng)
    colour = rng.uniform((45, 105, 35), (85, 150, 70))
    blade = _make_texture(size, colour, 7, rng)
    radii = rng.uniform((0.44, 0.3), (0.49, 0.4)) * size
    draw, centre = ImageDraw.Draw(blade), size / 2
    vein_colour = tuple(int(value) + 30 for value in colour)
    draw.line((0, centre, size, centre), vein_colour, size // 128)
    for x in np.linspace(0, size, 9).tolist():
        draw.line((x + size / 3, 0, x, centre, x + size / 3, size), vein_colour, size // 256)
    xs, mask = np.linspace(-1, 1, 60), Image.new("L", soil.size)
    half_contour = np.stack([xs, (1 - xs**2) ** 0.7], axis=1)
    contour = np.concatenate([half_contour, -half_contour]) * radii + centre
    ImageDraw.Draw(mask).polygon(contour.ravel().tolist(), 255)
    return Image.composite(blade, soil, mask), radii


def _draw_lesions(
    image: Image.Image,
    leaf_radii: np.ndarray,
    spot_count: int,
    spot_size_range: tuple[float, float],
    rng: np.random.Generator,
) -> list[Annotation]:
    """Draw lesions that do not overlap. One is omitted if 20 attempts find no free position."""
    patch_sizes = rng.uniform(0.12, 0.9, rng.integers(0, 3)) ** 1.5 * leaf_radii.min()
    spot_sizes = rng.uniform(
        *spot_size_range, rng.integers(spot_count // 2, spot_count * 3 // 2 + 1)
    )
    names = ["blight"] * len(patch_sizes) + ["rust"] * len(spot_sizes)
    annotations: list[Annotation] = []
    for name, size in zip(names, [*patch_sizes + image.width / 16, *spot_sizes], strict=True):
        radii = size / 2 * rng.uniform(0.9, 1.1) ** np.array([1, -1])
        boxes = np.array([annotation.box for annotation in annotations]).reshape(-1, 4)
        for _ in range(20):
            offset = rng.uniform(-1, 1, 2) * leaf_radii
            low, high = ((image.width / 2 + offset + sign * radii).round() for sign in (-1, 1))
            is_on_leaf = np.linalg.norm((np.abs(offset) + radii * 0.7) / leaf_radii) < 0.85
            if (
                is_on_leaf
                and not ((low < boxes[:, 2:] + 2) & (high > boxes[:, :2] - 2)).all(1).any()
            ):
                for colour, margin in zip(_LESION_COLOURS[name], (0, radii * 0.35), strict=True):
                    fill = tuple((np.array(colour) * rng.uniform(0.88, 1.12)).astype(int).tolist())
                    box = [*(low + margin), *np.maximum(high - 1 - margin, low + margin)]
                    ImageDraw.Draw(image).ellipse(box, fill)
                annotations.append(Annotation(name, (*low, *high)))
                break
    return annotations
