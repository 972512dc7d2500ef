"""Control over the running statistics of normalisation layers during a forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from leafspot.nn.standardise import Standardise
from leafspot.ops.constants import make_constant


@contextmanager
def control_statistics(network: nn.Module, batch_size: int, warm_up: bool) -> Iterator[None]:
    """Keep the statistics of frozen modules unchanged during a forward pass.

    Args:
        network: Its layers' settings are restored afterwards.
        batch_size: With 1, batch norm that gets one value a channel uses its running statistics.
        warm_up: Average a layer's first batches equally, until its momentum is the larger weight.
    """
    with ExitStack() as stack:

        def override_attribute(layer: nn.Module, name: str, value: Any) -> None:
            stack.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        def skip_single_value(layer: nn.Module, inputs: tuple[Tensor]) -> None:
            if inputs[0].numel() == inputs[0].shape[1]:
                override_attribute(layer, "training", False)

        for layer in _iter_frozen_modules(network) if network.training else ():
            if layer.training and isinstance(layer, BatchNorm | Standardise):
                override_attribute(layer, "training", False)
        layers: list[Any] = [
            layer
            for layer in network.modules()
            if isinstance(layer, BatchNorm) and layer.training and layer.track_running_stats
        ]
        for layer in layers if batch_size == 1 else ():
            if not isinstance(layer, nn.SyncBatchNorm):  # the other processes would wait for it
                stack.enter_context(layer.register_forward_pre_hook(skip_single_value))
        if warm_up and (layers := [layer for layer in layers if layer.momentum]):
            # The weights depend on a counter on the device, so the average is taken there: with a
            # momentum of 1 the layers store the batch's statistics, which are blended afterwards.
            stack.enter_context(_blend_statistics(layers))
            for layer in layers:
                override_attribute(layer, "momentum", 1.0)
        yield


@contextmanager
def _blend_statistics(layers: list[Any]) -> Iterator[None]:
    # Through `data`: autograd saves these buffers, and would refuse an update before backward.
    buffers = [b.data for layer in layers for b in (layer.running_mean, layer.running_var)]
    previous_values = torch.foreach.clone(buffers)
    try:
        yield
    finally:
        batch_counts = torch.stack([layer.num_batches_tracked for layer in layers]).clamp(min=1)
        momenta = make_constant([layer.momentum for layer in layers], buffers[0].float())
        weights = 1 - momenta.maximum(1 / batch_counts)
        torch.foreach.lerp_(buffers, previous_values, weights.repeat_interleave(2).unbind())


def _iter_frozen_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield frozen modules. One without parameters follows the nearest container that has any."""
    if any(parameter.requires_grad for parameter in module.parameters()):
        for child in module.children():
            yield from _iter_frozen_modules(child)
    elif next(module.parameters(), None) is not None:
        yield from module.modules()


def restore_fused_activations(network: nn.Module) -> None:
    """Undo a side effect of converting to or from `SyncBatchNorm`.

    torch's converter keeps the activation of timm's fused layers as a child that is never called.
    """
    for layer in network.modules():
        is_fused = isinstance(layer, BatchNorm) and hasattr(layer, "act")
        if is_fused and not isinstance(layer, BatchNormAct2d | SyncBatchNormAct):
            is_synchronised = isinstance(layer, nn.SyncBatchNorm)
            layer.__class__ = SyncBatchNormAct if is_synchronised else BatchNormAct2d
