"""The loop from a source of photos to results."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, Literal

from torch import Tensor

from leafspot._utils.memory import raise_trim_threshold
from leafspot._utils.parallel import read_ahead, track_progress, try_read
from leafspot._utils.precision import Precision
from leafspot.errors import DataError, DataWarning, PredictionError
from leafspot.images.conversion import Size, to_tensor
from leafspot.images.decoding import Photo, load_pixels
from leafspot.images.sources import Source, copy_photo, is_lazy_source, iterate_photos
from leafspot.results import Result

type OnError = Literal["raise", "skip"]
type _LoadedPhoto = tuple[Photo, Tensor, Size] | DataError

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 32
_CPU_BATCH_PIXELS = 1 << 18  # a CPU slows down once a batch's feature maps outgrow its caches
_GPU_BATCH_PIXELS = 1 << 23


class Predictor[R: Result]:
    """Decodes photos in threads, batches them, and turns a model's outputs into results.

    It has no state but `model`, a torch model or an exported one, which provides `device` and
    `inference_mode`. A subclass implements `predict_batch`.

    Args:
        model: The model to run.

    Examples:
        >>> isinstance(detector.predictor, leafspot.Predictor), detector.predictor.model is detector
        (True, True)
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def max_long_side(self) -> int:
        raise NotImplementedError

    @property
    def max_batch_size(self) -> int:
        return _CPU_BATCH_SIZE if self.model.device.type == "cpu" else _GPU_BATCH_SIZE

    @property
    def max_batch_pixels(self) -> int:
        return _CPU_BATCH_PIXELS if self.model.device.type == "cpu" else _GPU_BATCH_PIXELS

    def load_image(self, photo: Photo) -> tuple[Tensor, Size]:
        """Return the model's uint8 (3, H, W) input and the photo's full size. Runs in a thread."""
        pixels, size = load_pixels(photo, self.max_long_side, enlarge=False)
        return to_tensor(pixels), size

    def predict_batch(
        self,
        photos: Sequence[Photo],
        images: Sequence[Tensor],
        sizes: Sequence[Size],
        /,
        *args: Any,
        **options: Any,
    ) -> list[R]:
        """Return one result for each photo, given what `load_image` returned for it."""
        raise NotImplementedError

    def stream(
        self, source: Source, *, precision: Precision | None = None, **options: Any
    ) -> Iterator[R | DataError]:
        """Yield each photo's result, or a `DataError` if the photo is unreadable.

        Args:
            source: As for a model's `predict`.
            precision: `"32-true"` or `"bf16-mixed"`; by default the fastest for the device.
            **options: For `predict_batch`.
        """
        raise_trim_threshold()
        indices = count()
        items = self._load_images(source)
        for batch in _make_batches(items, self.max_batch_size, self.max_batch_pixels):
            columns = list(zip(*(i for i in batch if not isinstance(i, DataError)), strict=True))
            with self.model.inference_mode(precision):
                results = iter(self.predict_batch(*columns, **options) if columns else ())
            for item, index in zip(batch, indices, strict=False):
                if isinstance(item, DataError):
                    yield item
                else:
                    result = next(results)
                    result.source_index = index
                    yield result

    def _load_images(self, source: Source) -> Iterator[_LoadedPhoto]:
        photos: Iterable[Photo | DataError]
        if is_lazy_source(source):  # each is copied before the source is asked for the next
            photos, total = (try_read(copy_photo, photo) for photo in iterate_photos(source)), None
        else:
            total = len(photos := list(iterate_photos(source)))
        # While a GPU works on one batch, the threads decode the next.
        buffer_size = 0 if self.model.device.type == "cpu" else self.max_batch_size
        loaded_photos = read_ahead(lambda p: (p, *self.load_image(p)), photos, buffer_size)
        return track_progress(loaded_photos, total, "Predicting")


def collect_results[R](outcomes: Iterable[R | DataError], on_error: OnError) -> list[R]:
    """Return the results of a stream, and report its errors together at the end."""
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
    outcomes = list(outcomes)
    results = [outcome for outcome in outcomes if not isinstance(outcome, DataError)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, DataError)]
    error = PredictionError([problem for error in errors for problem in error.problems], results)
    if errors and on_error == "raise":
        raise error
    if errors:
        warnings.warn(f"Skipped {error}", DataWarning, stacklevel=3)
    return results


def _make_batches(
    items: Iterable[_LoadedPhoto], max_size: int, max_pixels: int
) -> Iterator[list[_LoadedPhoto]]:
    batch, pixel_count = [], 0
    for item in items:
        batch.append(item)
        pixel_count += 0 if isinstance(item, DataError) else item[1].numel() // 3
        if len(batch) == max_size or pixel_count >= max_pixels:
            yield batch
            batch, pixel_count = [], 0
    if batch:
        yield batch
