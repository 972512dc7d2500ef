"""The duplicate search: recall on edited copies, the groups that it joins, and opening times."""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from measurement import print_metrics
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import leafspot
from leafspot.data.catalog.metadata import ImageMetadata, read_image_metadata, stack_features
from leafspot.data.duplicates import search
from leafspot.data.formats.validation_log import ValidationLog
from leafspot.images.fingerprints import make_fingerprints

DATAMODULES = {
    "voc": leafspot.VOCDataModule,
    "coco": leafspot.COCODataModule,
    "classes": leafspot.ImageFolderDataModule,
}
BILINEAR = Image.Resampling.BILINEAR


def crop_square(image: Image.Image, x: float, y: float, side_length: float) -> Image.Image:
    """All arguments are fractions of the image's width and height."""
    return image.crop(tuple(np.multiply((x, y, x + side_length, y + side_length), image.size * 2)))


def make_edited_copies(
    image: Image.Image, rng: np.random.Generator
) -> dict[str, list[Image.Image]]:
    """Return each edit's copy of `image` or, for overlapping crops, its two copies."""
    brightened = ImageEnhance.Brightness(image).enhance(1.25)
    combined = crop_square(brightened, 0.1, 0.1, 0.85).rotate(rng.uniform(-30, 30), BILINEAR)
    return {
        "brightened 5%": [ImageEnhance.Brightness(image).enhance(1.05)],
        "brightened 25%": [brightened],
        "cropped 2%": [crop_square(image, 0.02, 0.02, 0.96)],
        "cropped to 70%": [crop_square(image, *rng.uniform(0, 0.3, 2), 0.7)],
        "letterboxed": [ImageOps.pad(image, (640, 400), color=(114, 114, 114))],
        "shrunk to 128 px": [ImageOps.contain(image, (128, 128))],
        "flipped and stretched": [ImageOps.flip(image).resize((600, 300))],
        "rotated": [image.rotate(rng.uniform(0, 360), BILINEAR)],
        "rotated, expanded": [image.rotate(rng.uniform(0, 360), BILINEAR, expand=True)],
        "combined": [ImageOps.contain(ImageOps.mirror(combined), (256, 256))],
        "overlapping crops": [crop_square(image, 0, 0, 0.75), crop_square(image, 0.2, 0.2, 0.75)],
    }


def read_metadata(root: Path, paths: Sequence[Path]) -> list[ImageMetadata]:
    metadata = read_image_metadata(root, paths, ValidationLog())
    return [metadata[path] for path in paths]


def measure_recall(data: leafspot.PhotoDataModule, split: str, temporary_directory: Path) -> None:
    """Each edit is searched for alone, among all other photos, so that no third copy helps."""
    rng, paths = np.random.default_rng(0), {}
    originals = [sample.path for sample in data.samples(split)]
    for index, original in enumerate(originals):
        for name, images in make_edited_copies(Image.open(original).convert("RGB"), rng).items():
            pair = [
                temporary_directory / f"{name} {index} {copy_index}.jpg"
                for copy_index in range(len(images))
            ]
            for image, path in zip(images, pair, strict=True):
                image.save(path, quality=75)
            paths.setdefault(name, []).append([original, *pair][-2:])
    other_metadata = [entry.metadata for entry in data.catalog.entries if entry.split != split]
    count, totals = len(originals), np.zeros(2, int)
    for name, pairs in paths.items():
        references, copies = (
            read_metadata(temporary_directory, column) for column in zip(*pairs, strict=True)
        )
        photos = references + copies + other_metadata
        groups = search.label_components(len(photos), search.find_duplicates(photos))
        is_grouped = groups[:count] == groups[count : 2 * count]
        fingerprints = make_fingerprints(stack_features(references + other_metadata))
        is_fingerprinted = search.match_fingerprints(copies, fingerprints.records)
        totals += is_grouped.sum(), is_fingerprinted.sum()
        missed = [
            originals[index].name for index in np.flatnonzero(~is_grouped | ~is_fingerprinted)
        ]
        print_metrics(
            name,
            count=count,
            grouped=is_grouped.sum(),
            fingerprinted=is_fingerprinted.sum(),
            missed=missed,
        )
    grouped, fingerprinted = totals / (count * len(paths))
    print_metrics("recall", count=count * len(paths), grouped=grouped, fingerprinted=fingerprinted)


def draw_groups(data: leafspot.PhotoDataModule, output_path: Path) -> None:
    """Draw each joined pair, to verify visually that it shows one leaf."""
    pairs = [(paths[0], path) for paths in data.audit().copies for path in paths[1:]]
    grid = Image.new("RGB", (6 * 266, max(-(-len(pairs) // 6), 1) * 134))
    for index, pair in enumerate(pairs):
        for column, path in enumerate(pair):
            corner = (index % 6 * 266 + column * 128, index // 6 * 134)
            grid.paste(Image.open(path).resize((128, 128)), corner)
            ImageDraw.Draw(grid).text(corner, path.stem[-18:], stroke_width=1, stroke_fill="black")
    grid.save(output_path)


def measure_setup_time(
    datamodule_class: type[leafspot.PhotoDataModule], root: Path
) -> leafspot.PhotoDataModule:
    for name in ("first", "second"):
        start_time, cpu_start_time = time.perf_counter(), time.process_time()
        data = datamodule_class(root)
        seconds = time.perf_counter() - start_time
        cpu_seconds = time.process_time() - cpu_start_time
        print_metrics(
            f"{name} opening of {len(data.samples())} photos",
            seconds=seconds,
            cpu_seconds=cpu_seconds,
            groups=len(data.audit().copies),
        )
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["recall", "groups", "opening"])
    parser.add_argument("root", type=Path, nargs="?", help="the dataset for recall and groups")
    parser.add_argument("--format", choices=DATAMODULES, default="voc")
    parser.add_argument("--split", default="test", help="whose photos are edited")
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--output", type=Path, default=Path("groups.png"))
    arguments = parser.parse_args()
    if arguments.root is None and arguments.benchmark != "opening":
        parser.error(f"{arguments.benchmark} needs a root")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["LEAFSPOT_CACHE"] = str(Path(temporary_directory, "cache"))
        if arguments.benchmark == "opening":
            for count in arguments.counts:
                root = Path(temporary_directory, str(count))
                leafspot.make_synthetic_leaves(root, count, size=416, seed=count)
                measure_setup_time(leafspot.VOCDataModule, root)
            return
        data = measure_setup_time(DATAMODULES[arguments.format], arguments.root)
        if arguments.benchmark == "recall":
            measure_recall(data, arguments.split, Path(temporary_directory))
        else:
            draw_groups(data, arguments.output)


if __name__ == "__main__":
    main()
