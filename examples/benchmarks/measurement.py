"""Timing and memory measurement. Memory is read from /proc, so the benchmarks need Linux."""

import logging
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)

CPU_TRAINER_ARGUMENTS = {"enable_progress_bar": False, "accelerator": "cpu"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # of detection.py and speed.py
TRAINER_ARGUMENTS = CPU_TRAINER_ARGUMENTS | {"accelerator": DEVICE}
WORKER_COUNT = 0 if DEVICE == "cpu" else 8


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        torch.get_device_module(DEVICE).synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_interleaved(
    functions: dict[str, Callable[[], object]], round_count: int = 5
) -> dict[str, float]:
    """Return median seconds after a warm-up. Interleaving spreads system load evenly."""
    durations = [
        {name: measure_seconds(function) for name, function in functions.items()}
        for _ in range(round_count + 1)
    ][1:]
    return {name: statistics.median(row[name] for row in durations) for name in functions}


def get_memory_mb(field: str = "VmHWM") -> float:
    """Return this process's peak resident memory or, with "VmRSS", its current one."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def print_metrics(title: str, **metrics: object) -> None:
    cells = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in metrics.items()
    )
    print(f"{title}: {'  '.join(cells)}", flush=True)
