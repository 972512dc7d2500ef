"""Loading and predicting at scale, on synthetic photos."""

import argparse
import os
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from measurement import get_memory_mb, measure_seconds, print_metrics, reset_peak_memory
from PIL import Image

import leafspot

VOC_TEMPLATE = (
    "<annotation>"
    + "<object><name>rust</name><bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax>"
    "<ymax>{1}</ymax></bndbox></object>" + "</annotation>"
)


def write_photos(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Write distinct smooth images with sensor-like noise, for realistic file sizes."""
    root.mkdir(parents=True)
    rng = np.random.default_rng(count)
    noise = Image.fromarray(rng.integers(0, 256, size[::-1], dtype=np.uint8)).convert("RGB")
    for index in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        smooth = coarse.resize(size, Image.Resampling.BILINEAR)
        Image.blend(smooth, noise, 0.05).save(root / f"{index}.jpg", quality=90)
        (root / f"{index}.xml").write_text(VOC_TEMPLATE.format(10, 11 + size[0] // 70))
    return root


def benchmark_prediction_memory(temporary_directory: Path) -> None:
    root = write_photos(temporary_directory / "small", 10_000, (160, 120))
    model = leafspot.ImprovedFasterRCNN(["rust"], pretrained=False, proposals=20)
    model.framing = leafspot.Framing(64, 64)
    paths, results = sorted(root.glob("*.jpg")), []
    for chunk in (paths[:1000], paths[1000:10_000]):
        results += model.predict(chunk)
        print_metrics(f"after predicting {len(results)} photos", mb=get_memory_mb("VmRSS"))


def benchmark_loading(temporary_directory: Path) -> None:
    root = write_photos(temporary_directory / "12mp", 16, (4000, 3000))
    data = leafspot.VOCDataModule(root, image_size=640, crop=640, split=(1, 0, 0))
    loader = data.train_dataloader()
    import albumentations  # after leafspot has disabled its update check

    transforms = [albumentations.LongestMaxSize(640), albumentations.Affine(scale=(0.77, 1.3), p=1)]
    transforms += [albumentations.D4(), albumentations.RandomBrightnessContrast(p=0.8)]
    pipeline = albumentations.Compose(
        transforms, albumentations.BboxParams("pascal_voc", ["labels"])
    )

    def run_baseline_epoch() -> None:
        for sample in data.samples():
            image = np.asarray(Image.open(sample.path).convert("RGB"))
            pipeline(image=image, bboxes=sample.boxes.numpy(), labels=sample.labels.tolist())

    cold_seconds = measure_seconds(lambda: list(loader))
    warm_seconds = measure_seconds(lambda: list(loader), 3)
    baseline_seconds = measure_seconds(run_baseline_epoch, 3)
    print_metrics(
        "an epoch of 16 12-megapixel photos, seconds",
        first=cold_seconds,
        later=warm_seconds,
        pillow=baseline_seconds,
        first_ratio=baseline_seconds / cold_seconds,
        later_ratio=baseline_seconds / warm_seconds,
        file_mb=data.samples()[0].path.stat().st_size / 1e6,
    )


def benchmark_large_photo(temporary_directory: Path) -> None:
    path = temporary_directory / "64mp.jpg"
    Image.open(next((temporary_directory / "12mp").glob("*.jpg"))).resize((9248, 6936)).save(path)
    model = leafspot.ImprovedFasterRCNN(["rust"], pretrained=False)
    model.framing = leafspot.Framing(9248, 512)
    reset_peak_memory()
    seconds = measure_seconds(lambda: model.predict(path))
    print_metrics(
        "predicting 64 megapixels at full scale", seconds=seconds, peak_mb=get_memory_mb()
    )


def benchmark_input_limits(temporary_directory: Path) -> None:
    def assert_rejected(root: Path) -> None:
        with suppress(leafspot.DataError):
            leafspot.VOCDataModule(root)
            raise AssertionError(f"{root} was accepted")

    roots = {
        name: write_photos(temporary_directory / name, 1, (64, 64))
        for name in ("pixels", "bytes", "boxes")
    }
    Image.new("L", (8, 8)).save(roots["pixels"] / "0.jpg", "PNG")
    png = bytearray((roots["pixels"] / "0.jpg").read_bytes())
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (roots["pixels"] / "0.jpg").write_bytes(png)
    os.truncate(roots["bytes"] / "0.xml", 8 << 30)
    voc_object = (
        VOC_TEMPLATE.format(1, 9).removeprefix("<annotation>").removesuffix("</annotation>")
    )
    (roots["boxes"] / "0.xml").write_text(f"<annotation>{voc_object * 130_000}</annotation>")
    reset_peak_memory()
    durations = {
        name: measure_seconds(lambda path=root: assert_rejected(path))
        for name, root in roots.items()
    }
    print_metrics("rejecting input over a limit, seconds", **durations, peak_mb=get_memory_mb())


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["LEAFSPOT_CACHE"] = str(Path(temporary_directory, "cache"))
        for benchmark in (
            benchmark_loading,
            benchmark_large_photo,
            benchmark_input_limits,
            benchmark_prediction_memory,
        ):
            benchmark(Path(temporary_directory))


if __name__ == "__main__":
    main()
