import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from helpers import make_image, write_file, write_image
from PIL import Image, ImageCms, ImageOps, ImageSequence

from leafspot import DataError
from leafspot.images.decoding import load_pixels
from leafspot.images.sources import list_photos

GREEN = (40, 160, 80)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_pixels_applies_exif_orientation(tmp_path, suffix, orientation):
    path = write_image(tmp_path / f"a.{suffix}", (128, 64), orientation=orientation)
    expected = ImageOps.exif_transpose(Image.open(path))
    assert load_pixels(path)[1] == ((64, 128) if orientation >= 5 else (128, 64))
    assert np.array_equal(load_pixels(path)[0], expected)
    assert np.array_equal(load_pixels(Image.open(path))[0], expected)
    assert load_pixels(path, 32)[0].shape[:2] == (expected.height // 4, expected.width // 4)


def make_palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *GREEN])
    return image


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("CMYK", (8, 8), (215, 95, 175, 0)), {"format": "JPEG"}, GREEN),
        (Image.new("RGBA", (8, 8), (*GREEN, 255)), {"format": "PNG"}, GREEN),
        (Image.new("RGBA", (8, 8), (*GREEN, 0)), {"format": "PNG"}, (255, 255, 255)),
        (make_palette_image(), {"format": "PNG"}, GREEN),
        (Image.new("L", (8, 8), 90), {"format": "JPEG"}, (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), {"format": "PNG"}, (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), {"format": "TIFF"}, (90, 90, 90)),
        (
            Image.new("RGB", (8, 8), GREEN),
            {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (8, 8))]},
            GREEN,
        ),
        (Image.new("RGB", (8, 8), GREEN), {"format": "PNG", "icc_profile": b"broken"}, GREEN),
    ],
)
def test_load_pixels_converts_colour_modes_regardless_of_suffix(tmp_path, image, options, expected):
    image.save(tmp_path / "a.jpg", **options)
    assert load_pixels(tmp_path / "a.jpg", 4)[0][2, 2] == pytest.approx(np.array(expected), abs=2)


def test_load_pixels_applies_profile_named_srgb(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    Image.new("RGB", (8, 8), GREEN).save(tmp_path / "a.png", icc_profile=swapped)
    assert load_pixels(tmp_path / "a.png")[0][0, 0] == pytest.approx(np.array([160, 40, 80]), abs=2)


def test_load_pixels_converts_linear_profile(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    start = srgb.index(b"para")  # the tone curve that all channels share
    linear = srgb[:start] + b"curv" + bytes(8) + srgb[start + 12 :]
    Image.new("RGB", (8, 8), (20, 55, 10)).save(tmp_path / "a.png", icc_profile=linear)
    assert load_pixels(tmp_path / "a.png")[0][0, 0] == pytest.approx(np.array([79, 128, 56]), abs=1)


@pytest.mark.parametrize(("name", "brand"), [("a.HEIC", b"heic"), ("a.jpg", b"mif1")])
def test_load_pixels_reads_heic_without_registering_plugin(tmp_path, name, brand):
    path = tmp_path / name
    pytest.importorskip("pillow_heif").from_pillow(make_image(1)).save(path, quality=95)
    path.write_bytes(path.read_bytes().replace(b"ftypheic", b"ftyp" + brand))
    assert np.abs(load_pixels(path)[0] - np.array(make_image(1), int)).mean() < 6
    assert "HEIF" not in Image.OPEN


@pytest.mark.filterwarnings("error")
def test_pillow_pixel_limit_is_replaced_for_all_pages_and_restored(tmp_path, monkeypatch):
    thumbnail = make_image(1, (8, 6))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    path = write_image(tmp_path / "a.tif", save_all=True, append_images=[thumbnail])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_pixels(path)[0].shape == (48, 64, 3) and Image.MAX_IMAGE_PIXELS == 100


def test_draft_decoding_matches_full_decoding(tmp_path):
    path = write_image(tmp_path / "a.jpg", (1003, 757))
    expected = np.array(Image.open(path).resize((100, 75), Image.Resampling.BILINEAR), int)
    assert np.abs(load_pixels(path, 100)[0] - expected).mean() < 1.5


def test_load_pixels_accepts_arrays_and_tensors():
    array = np.array(make_image(1))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    sources = [array / 255, array.astype(int), tensor, tensor / 255, torch.stack([tensor] * 2)]
    assert np.array_equal([load_pixels(photo)[0] for photo in list_photos(sources)], [array] * 6)


@pytest.mark.parametrize(
    "array", [np.full((9, 9, 3), -1.5), np.zeros((9, 9, 7)), np.zeros((0, 9, 3))]
)
def test_load_pixels_rejects_invalid_arrays(array):
    with pytest.raises(DataError, match="ndarray"):
        load_pixels(array)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.8])
def test_load_pixels_names_truncated_file(tmp_path, fraction):
    content = write_image(tmp_path / "cut.jpg", (400, 300)).read_bytes()
    with pytest.raises(DataError, match=r"cut\.jpg"):
        load_pixels(write_file(tmp_path / "cut.jpg", content[: int(len(content) * fraction)]), 50)


def test_pixel_limit_admits_200_megapixels_and_precedes_decoding(tmp_path):
    Image.new("L", (16320, 12240)).save(tmp_path / "phone.jpg")
    assert load_pixels(tmp_path / "phone.jpg", 64)[1] == (16320, 12240)
    content = bytearray(write_image(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(DataError, match="limit of 250 megapixels"):
        load_pixels(write_file(tmp_path / "a.png", bytes(content)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"II*\0", b"MM\0*\0\0", b"junk" * 9, b"II+\0\x08\0\0\0"])
def test_load_pixels_ignores_corrupt_exif(tmp_path, suffix, exif):
    expected = load_pixels(write_image(tmp_path / f"clean.{suffix}", seed=1))[0]
    path = write_image(tmp_path / f"a.{suffix}", seed=1, exif=b"Exif\0\0" + exif, dpi=(300, 300))
    assert np.array_equal(load_pixels(path)[0], expected)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_load_pixels_accepts_exif_truncated_at_any_byte(tmp_path):
    exif = Image.Exif()
    exif.update({274: 6, 282: 72.0})  # orientation, then resolution
    content = exif.tobytes()
    sizes = [
        load_pixels(write_image(tmp_path / "a.jpg", exif=content[:length]))[1]
        for length in range(6, len(content))
    ]
    assert (sizes[0], sizes[-1]) == ((64, 48), (48, 64))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_load_pixels_rejects_multipage_file_but_accepts_its_frames(tmp_path, suffix):
    pages = [Image.new("RGB", (8, 8), (level,) * 3) for level in (0, 80, 160, 240)]
    pages[0].save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=pages[1:])
    with pytest.raises(DataError, match="several pages"):
        load_pixels(path)
    with Image.open(path) as image:
        levels = [
            load_pixels(page)[0].mean() for page in list_photos([ImageSequence.Iterator(image)])
        ]
    assert levels == pytest.approx([0, 80, 160, 240], abs=3)


def test_load_pixels_ignores_tiff_thumbnail(tmp_path):
    thumbnail = make_image(1, (8, 6))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    path = write_image(tmp_path / "a.tif", seed=1, save_all=True, append_images=[thumbnail])
    assert np.array_equal(load_pixels(path)[0], make_image(1))


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_load_pixels_rejects_unscaled_16_bit_samples(tmp_path, suffix, mode):
    expected = np.array(make_image(1).convert(mode))
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(path, expected.astype(np.uint16) * 257)
    assert np.array_equal(
        load_pixels(path)[0][..., 1], np.array(Image.fromarray(expected).convert("RGB"))[..., 1]
    )
    for bit_depth in (8, 12, 14):
        cv2.imwrite(path, values := expected.astype(np.uint16) << bit_depth - 8)
        for source in (path, values):
            with pytest.raises(DataError, match="below 16384"):
                load_pixels(source)
