"""The fastest precision that a device runs safely."""

from typing import Literal

import torch
from lightning import Trainer
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision
from lightning.pytorch.utilities import rank_zero_info

type Precision = Literal["32-true", "bf16-mixed"]


def get_fastest_precision(device_type: str) -> Precision:
    """Return mixed bfloat16 where it is native. Emulated, it is many times slower than float32."""
    is_native = (
        torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        if device_type == "cuda"
        else device_type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    )
    return "bf16-mixed" if is_native else "32-true"


def use_mixed_precision(trainer: Trainer) -> None:
    """Replace true 16-bit precision, which rounds boxes: 601 becomes 600 in bfloat16."""
    if isinstance(trainer.precision_plugin, HalfPrecision):
        device_type = trainer.strategy.root_device.type
        is_float16 = trainer.precision == "16-true" and device_type != "cpu"
        precision: Literal["16-mixed", "bf16-mixed"] = "16-mixed" if is_float16 else "bf16-mixed"
        rank_zero_info(f"Using {precision}, as {trainer.precision} would round boxes and scores.")
        trainer.strategy.precision_plugin = MixedPrecision(precision, device_type)


def make_autocast(device_type: str, precision: Precision | None) -> torch.autocast:
    """Return the autocast context of `precision`, or of the fastest one if it is None."""
    if precision not in (None, "32-true", "bf16-mixed"):
        raise ValueError(f'precision must be "32-true" or "bf16-mixed", not {precision!r}.')
    is_mixed = (precision or get_fastest_precision(device_type)) == "bf16-mixed"
    return torch.autocast(device_type, torch.bfloat16 if is_mixed else None, enabled=is_mixed)
