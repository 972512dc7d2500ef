"""Write a copy of a VOC dataset with small photos, like those of many public datasets."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

import leafspot


def shrink_sample(sample: leafspot.Sample, long_side: int, path: Path) -> leafspot.Sample:
    scale = long_side / max(sample.size)
    size = tuple(round(length * scale) for length in sample.size)
    with Image.open(sample.path) as image:
        resized = ImageOps.exif_transpose(image).convert("RGB").resize(size, Image.LANCZOS)
    resized.save(path, quality=95)
    return dataclasses.replace(
        sample, path=path, size=size, boxes=sample.boxes * scale, areas=None, segmentations=None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("output_directory")
    parser.add_argument("--long-side", type=int, default=256)
    arguments = parser.parse_args()
    data = leafspot.VOCDataModule(arguments.root)
    with tempfile.TemporaryDirectory() as directory:
        # Duplicates are dropped now, as they are harder to recognise in small photos.
        samples = {
            split: [
                shrink_sample(entry.sample, arguments.long_side, Path(directory, f"{split}{i}.jpg"))
                for i, entry in enumerate(data.held_out(split))
            ]
            for split in ("train", "val", "test")
        }
        leafspot.write_labels(samples, arguments.output_directory, "voc")


if __name__ == "__main__":
    main()
