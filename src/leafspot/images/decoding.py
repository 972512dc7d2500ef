"""The decoder: from a file, array or tensor to EXIF-transposed sRGB pixels at a requested size."""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageCms,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)
from torch import Tensor

from leafspot.errors import DataError
from leafspot.images.conversion import Pixels, Size, check_16_bit_range, fit_size, to_uint8

type Photo = Path | Image.Image | np.ndarray | Tensor

MAX_PIXELS = 250_000_000
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's plugins have no common error class for corrupt data.
_DECODING_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
)
_pixel_limit_lock = threading.Lock()


class PhotoDecoder:
    """A photo whose header has been read.

    Attributes:
        image: The Pillow image, as stored.
        orientation: The EXIF orientation, from 1 to 8.
        size: The size after EXIF transposition.
    """

    def __init__(self, image: Image.Image, allow_draft: bool = False) -> None:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if 0 in image.size:
            raise ValueError("it has no pixels")
        self.image, self._allow_draft = image, allow_draft
        self._has_16_bit_samples = _has_16_bit_samples(image)
        self.orientation = _read_orientation(image)
        # Pillow transposes a TIFF itself.
        self._pending_orientation = 1 if image.format == "TIFF" else self.orientation
        self.size = get_oriented_size(image.size, self._pending_orientation)

    def decode(self, size: Size | None = None) -> Pixels:
        """Return the pixels at `size`. Call it once: a JPEG is decoded at reduced resolution."""
        stored_size = get_oriented_size(size or self.size, self._pending_orientation)
        image, profile = self.image, self.image.info.get("icc_profile")
        draft = image.draft(None, stored_size) if self._allow_draft else None
        if self._has_16_bit_samples:  # Pillow keeps the high byte of each
            check_16_bit_range(np.asarray(image))
        image = _normalise_mode(image)
        if image.size != stored_size:
            box = draft[1] if draft else None
            image = image.resize(stored_size, Image.Resampling.BILINEAR, box, reducing_gap=3)
        if profile and (transform := _build_srgb_transform(profile, image.mode)):
            image = transform.apply(image)
        if self._pending_orientation != 1:
            image = image.transpose(_EXIF_TRANSPOSES[self._pending_orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


@contextmanager
def open_photo(photo: Photo) -> Iterator[PhotoDecoder]:
    """Yield a decoder. An error in opening or decoding becomes a `DataError` that names `photo`."""
    name = photo if isinstance(photo, Path) else f"The input {type(photo).__name__}"
    try:
        if isinstance(photo, Path):
            with _open_file(photo) as image:
                yield PhotoDecoder(image, allow_draft=True)
        else:
            yield PhotoDecoder(photo if isinstance(photo, Image.Image) else _to_pil_image(photo))
    except FileNotFoundError as error:
        raise DataError(f"{name}: there is no such file or directory.") from error
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{name}: exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Resize it."
        ) from error
    except _DECODING_ERRORS as error:
        raise DataError(f"{name}: cannot be read as a photo ({error}).") from error


def load_pixels(
    photo: Photo, long_side: int | None = None, enlarge: bool = True
) -> tuple[Pixels, Size]:
    """Return the pixels, resized to `long_side` unless it is None, and the photo's full size."""
    with open_photo(photo) as decoder:
        size = fit_size(decoder.size, long_side, enlarge) if long_side else None
        return decoder.decode(size), decoder.size


def resize_pixels(pixels: Pixels, size: Size) -> Pixels:
    """Resize to exactly `size`, with the filter that decoding uses."""
    return PhotoDecoder(Image.fromarray(pixels)).decode(size)


def get_oriented_size(size: Size, orientation: int) -> Size:
    """Return `size` after the transposition of an EXIF `orientation`."""
    return (size[1], size[0]) if orientation >= 5 else size


def _open_file(path: Path) -> Image.Image:
    # Pillow's limit is a global, and below the size of phone photos and scans. It is checked as
    # headers are read, so it is replaced by ours only for that time.
    with _pixel_limit_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            image = Image.open(path)
            if not _has_multiple_pages(image):
                return image
        except UnidentifiedImageError:
            return _open_unidentified(path)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
    image.close()
    raise ValueError(
        "it has several pages or frames. Save each as a file, or predict on "
        "PIL.ImageSequence.Iterator(PIL.Image.open(path))"
    )


class _JpegWithoutDpi(JpegImagePlugin.JpegImageFile):
    """Pillow rejects a whole JPEG whose EXIF resolution is truncated, and has no option for it."""

    def _read_dpi_from_exif(self) -> None:
        pass


def _open_unidentified(path: Path) -> Image.Image:
    """Use the plugins' classes, as registering them would change Pillow for the whole process."""
    with suppress(SyntaxError):  # another format
        return _JpegWithoutDpi(path)
    with suppress(SyntaxError, ImportError):
        from pillow_heif import HeifImageFile

        return HeifImageFile(path)
    raise ValueError('unknown format or corrupt header; HEIC needs: pip install "leafspot[heic]"')


def _has_multiple_pages(image: Image.Image) -> bool:
    """Previews, depth maps and transparency masks beside the primary image are not pages."""
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return False
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    for index in range(1, image.n_frames):
        image.seek(index)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:  # reduced, or a mask
            return True
    image.seek(0)
    return False


def _has_16_bit_samples(image: Image.Image) -> bool:
    """Return whether Pillow reduces the file's 16-bit colour samples to an 8-bit mode."""
    is_colour = len(image.getbands()) > 1
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return is_colour and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return (
        is_colour
        and isinstance(image, PngImagePlugin.PngImageFile)
        and any(";16" in str(tile.args) for tile in image.tile)
    )


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the EXIF block is corrupt, as viewers do."""
    if image.format == "PNG":
        image.load()  # EXIF may follow the pixels, whose errors must not be suppressed
    with suppress(*_DECODING_ERRORS):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _EXIF_TRANSPOSES:
            return int(orientation)
    return 1


def _to_pil_image(values: np.ndarray | Tensor) -> Image.Image:
    if isinstance(values, Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    if values.ndim == 3 and values.shape[0] in (1, 3, 4) and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"expected shape (H, W, 3) or (3, H, W), not {values.shape}")
    return Image.fromarray(to_uint8(values[..., 0] if values.shape[2:] == (1,) else values))


def _normalise_mode(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, CMYK or greyscale, compositing any transparency on white."""
    if image.mode[0] in "IF":
        return Image.fromarray(to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        mode = "L" if image.mode in ("L", "LA") else "RGB"  # that of the colour profile
        image, background = image.convert(f"{mode}A"), Image.new(mode, image.size, "white")
        background.paste(image, mask=image)
        return background
    return image if image.mode in ("RGB", "CMYK", "L") else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a corrupt profile too
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
