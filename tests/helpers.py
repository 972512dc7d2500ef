"""Test fixtures that do not use the library's writers, and settings for small models."""

import json
import os
import re
import zlib

import numpy as np
from lightning import Trainer
from PIL import Image

SEED = int(os.environ.get("LEAFSPOT_TEST_SEED", 0))  # no test may depend on its value
TINY = {"backbone": "mobilenetv3_small_050", "pretrained": False}
SHALLOW = {"backbone": "test_resnet", "pretrained": False}
BOX = (10, 8, 30, 20)


def make_image(seed, size=(64, 48)):
    """Return a smooth image that is no near-duplicate of another seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_image(path, size=(64, 48), seed=None, orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    if seed is None:  # from the path, without pytest's numbered directories
        names = [re.sub(r"^(pytest-|popen-gw|test_).*\d$", "", name) for name in path.parts[-3:]]
        seed = zlib.crc32("/".join(names).encode())
    make_image(seed, size).save(path, **options)
    return path


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def make_voc_object(name="rust", box=BOX, extra=""):
    coordinates = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    return f"<object><name>{name}</name>{extra}<bndbox>{coordinates}</bndbox></object>"


def make_voc_xml(objects=None, size=(64, 48), filename="stale.jpg"):
    size_element = "<size><width>{}</width><height>{}</height></size>".format(*size) if size else ""
    objects = make_voc_object() if objects is None else objects
    return f"<annotation>\n<filename>{filename}</filename>\n{size_element}\n{objects}</annotation>"


def write_voc_pair(directory, stem, objects=None, **options):
    write_file(directory / f"{stem}.xml", make_voc_xml(objects))
    return write_image(directory / f"{stem}.jpg", **options)


def write_class_directories(root, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            write_image(root / name / f"{index}.jpg")
    return root


def list_stems(data, split=None):
    return [sample.path.stem for sample in data.samples(split)]


def get_labels_by_stem(data):
    return {s.path.stem: list(zip(s.names, s.boxes.tolist(), strict=True)) for s in data.samples()}


QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def make_test_trainer(**arguments):
    return Trainer(**QUIET | {"logger": False, "enable_checkpointing": False} | arguments)


GREEN, BROWN, PAPER = (70, 130, 50), (110, 65, 30), (235, 235, 230)


def make_ellipse_mask(size, box):
    """Return a bool mask from the ellipse's equation, without any drawing library."""
    y, x = np.indices(size[::-1]) + 0.5
    x1, y1, x2, y2 = box
    return ((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1


def make_synthetic_image(size, background, *patches, noise=3):
    """Return an RGB array with (mask, colour) patches, in their order."""
    image = np.zeros((*size[::-1], 3)) + background
    for mask, colour in patches:
        image[mask] = colour
    image += np.random.default_rng(0).normal(0, noise, image.shape)
    return image.clip(0, 255).astype(np.uint8)


def compute_mask_iou(actual, expected):
    actual = np.asarray(actual)
    return (actual & expected).sum() / (actual | expected).sum()


class StubDetector:
    """A user-defined detector or locator with a constant prediction."""

    def __init__(self, *boxes, names=None, class_names=("rust",)):
        self.boxes, self.class_names = np.reshape(boxes, (-1, 4)), list(class_names)
        self.names = names or [class_names[0]] * len(boxes)

    def predict(self, images):
        return [self] * len(images)
