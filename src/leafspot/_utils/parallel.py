"""Reading of many photos: prefetching threads, and a progress bar for long jobs."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import torch
from rich.console import Console
from rich.progress import track

from leafspot.errors import DataError

_MAX_THREADS = 8  # each may hold a whole decoded photo
_PROGRESS_DELAY_SECONDS = 1.0


def try_read[T, R](read: Callable[[T], R], item: T | DataError) -> R | DataError:
    """Return `read(item)` or its `DataError`. An `item` that is an error is returned as it is."""
    try:
        return item if isinstance(item, DataError) else read(item)
    except DataError as error:
        return DataError(error.problems)  # without the traceback, which holds the pixels


def read_ahead[T, R](
    read: Callable[[T], R], items: Iterable[T | DataError], buffer_size: int = 0
) -> Iterator[R | DataError]:
    """Yield `try_read` of each item, in order. Pillow decodes without holding the GIL."""
    thread_count = min(torch.get_num_threads(), _MAX_THREADS)
    buffer_size = max(buffer_size, thread_count)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(lambda item: try_read(read, item), items, buffersize=buffer_size)


def read_all[T, R](read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results of `read_ahead`, but raise the first error."""
    for result in read_ahead(read, items):
        if isinstance(result, DataError):
            raise result
        yield result


def supports_progress_bars(console: Console) -> bool:
    """Return whether `console` can redraw a bar, for which a notebook needs ipywidgets."""
    return find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal


def track_progress[T](items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar after a delay, and with none in a log file."""
    iterator, deadline = iter(items), time.monotonic() + _PROGRESS_DELAY_SECONDS
    for count, item in enumerate(iterator, 1):
        yield item
        if time.monotonic() > deadline and count != total:
            if supports_progress_bars(console := Console(stderr=True)):
                yield from track(
                    iterator, description, total, count, console=console, transient=True
                )
            break
    yield from iterator
