"""The number of DataLoader workers, and their start method."""

import io
import multiprocessing
import pickle
import sys
from collections import ChainMap
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from lightning import Trainer
from lightning.pytorch.utilities import suggested_max_num_workers

from leafspot.data.datasets.base import ImageDataset
from leafspot.data.datasets.classification import FeatureDataset

_MAX_WORKER_COUNT = 8
_MIN_SPAWN_ITEM_COUNT = 200  # a spawned worker takes seconds to import torch
_QUEUED_BATCH_COUNT = 4  # for each worker: twice the number that it prefetches


def get_worker_options(
    dataset: Any, split: str, batch_size: int, num_workers: int | None, trainer: Trainer | None
) -> dict[str, Any]:
    """Return the DataLoader's keyword arguments that concern workers."""
    if num_workers is None and trainer and isinstance(dataset, ImageDataset):
        num_workers = _count_default_workers(dataset, split, batch_size, trainer)
    if not num_workers or isinstance(dataset, FeatureDataset):  # which runs the model
        return {}
    if isinstance(dataset, ImageDataset):
        dataset.cache.share_memory()
    return {
        "num_workers": num_workers,
        "persistent_workers": True,
        "pin_memory": trainer is not None and trainer.strategy.root_device.type == "cuda",
        "multiprocessing_context": "fork" if _can_fork() else _SpawnContext(),
    }


def _count_default_workers(
    dataset: ImageDataset[Any], split: str, batch_size: int, trainer: Trainer
) -> int:
    """Return the number of workers that speeds up `trainer` and fits in shared memory."""
    if not _can_fork() and (split != "train" or len(dataset) < _MIN_SPAWN_ITEM_COUNT):
        return 0
    count = min(suggested_max_num_workers(trainer.num_devices), _MAX_WORKER_COUNT)
    if trainer.strategy.root_device.type == "cpu":  # workers would take cores from the model
        count = int(split == "train" and dataset.cache.capacity < len(dataset.cache.sizes))
    if count:
        with torch.random.fork_rng(devices=[]):
            queued_bytes = count * _QUEUED_BATCH_COUNT * batch_size * dataset[0][0].nbytes
        try:  # containers often have only 64 MB, and a worker that exhausts it would crash
            _reserved = torch.empty(queued_bytes, dtype=torch.uint8).share_memory_()
            dataset.cache.share_memory()
        except RuntimeError:
            return 0
    return count


def _can_fork() -> bool:
    """Forking is instant, but it is unsafe on macOS, and a program may have chosen spawn."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


class _Pickler(cloudpickle.Pickler):
    """Sends a notebook's classes by value, and tensors and queues as shared handles."""

    @property
    def dispatch_table(self) -> Any:
        tables: Any = ForkingPickler(io.BytesIO()).dispatch_table, super().dispatch_table
        return ChainMap(*tables)


class _SpawnProcess(SpawnProcess):
    """Does not import the main script, which therefore needs no `__main__` guard."""

    def start(self) -> None:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main

    def __reduce__(self) -> tuple[Any, ...]:
        vars(process := SpawnProcess()).update(vars(self))
        _Pickler(buffer := io.BytesIO()).dump(process)
        return pickle.loads, (buffer.getvalue(),)


class _SpawnContext(SpawnContext):
    Process = _SpawnProcess
