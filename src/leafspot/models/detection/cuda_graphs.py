"""Replay a detector's forward and backward pass as a CUDA graph.

Launching the thousands of small kernels of a step takes ten times as long as running them.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from leafspot.nn.inspection import are_library_modules
from leafspot.structures import ImageBatch, TargetBatch

_EAGER_STEP_COUNT = 5  # of one shape before its capture, which costs about as many steps
_MAX_GRAPH_COUNT = 12
_MIN_PADDED_COUNTS = (128, 32)  # of boxes and of ignored boxes, so that few shapes occur
_MAX_MEMORY_FRACTION = 1 / 3  # a graph keeps its memory, and eager steps need theirs beside it
_SETTING_TYPES = (int, float, str, np.generic)

type Losses = dict[str, Tensor]


def sum_losses(terms: Losses) -> tuple[Tensor, Losses]:
    return torch.stack([term.float() for term in terms.values()]).sum(), terms


class LossGraphs:
    """A graph for each frequent batch shape. They are dropped whenever the model changes."""

    def __init__(self) -> None:
        self._state: list[Any] = []
        self._step_counts = Counter[tuple[Any, ...]]()
        self._graphs: dict[tuple[Any, ...], _CapturedStep] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LossGraphs, ()

    def compute_losses(
        self, model: Any, images: ImageBatch, targets: TargetBatch
    ) -> tuple[Tensor, Losses]:
        """Return the total of `model.losses`, ready for `backward`, and its terms."""
        if not _is_capturable(model):
            return sum_losses(model.losses(images, targets))
        if (state := _describe_state(model)) != self._state:
            self._state, self._step_counts, self._graphs = state, Counter(), {}
        targets = _pad_targets(targets)
        key = (images.pixels.dtype, *(tensor.shape for tensor in (*images, *targets)))
        if key in self._graphs:
            return self._graphs[key].replay([*images, *targets])
        self._step_counts[key] += 1
        if self._step_counts[key] != _EAGER_STEP_COUNT or len(self._graphs) == _MAX_GRAPH_COUNT:
            return sum_losses(model.losses(images, targets))
        step = _CapturedStep(model, [*images, *targets])
        result = step.capture(next(iter(self._graphs.values()), None))
        if step.graph:
            self._graphs[key] = step
        return result


def _is_capturable(model: Any) -> bool:
    """Collectives are not captured, and float16 needs its loss scale before the backward pass."""
    return (
        model.device.type == "cuda"
        and model.trainer.world_size == 1
        and model.trainer.precision in ("32-true", "bf16-mixed")
        and not (torch.compiler.is_compiling() or torch.is_anomaly_enabled())
        and are_library_modules(list(model.modules())[1:])
    )


def _describe_state(model: nn.Module) -> list[Any]:
    """Return what a graph depends on: tensors' addresses, and settings that a callback may set."""
    state: list[Any] = []
    for module in model.modules():
        attributes = vars(module).items()
        state += [
            module,
            *(v for k, v in attributes if k[0] != "_" and isinstance(v, _SETTING_TYPES)),
        ]
        tensors = chain(module._parameters.values(), module._buffers.values())
        state += [(t.data_ptr(), t.requires_grad) for t in tensors if t is not None]
    return state


def _pad_targets(targets: TargetBatch) -> TargetBatch:
    def pad_column(column: Tensor, min_count: int) -> Tensor:
        count = max(min_count, 1 << (column.shape[1] - 1).bit_length())
        return pad(column, (0, 0) * (column.ndim - 2) + (0, count - column.shape[1]))

    box_count, ignored_count = _MIN_PADDED_COUNTS
    return TargetBatch(*map(pad_column, targets, [box_count] * 3 + [ignored_count], strict=True))


class _CapturedStep(nn.Module):
    """The losses and gradients of `model` for inputs of one shape."""

    def __init__(self, model: Any, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.model, self.inputs = model, [tensor.clone() for tensor in inputs]
        self.trainable = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self.graph: Any = None
        self.stream: Any = None

    def forward(self) -> Losses:
        return self.model.losses(ImageBatch(*self.inputs[:2]), TargetBatch(*self.inputs[2:]))

    def capture(self, previous: _CapturedStep | None) -> tuple[Tensor, Losses]:
        """Run the step eagerly, and capture it too unless it waits for the GPU or is too large."""
        # Graphs can share memory, as each step's results are copied out before the next replay.
        stream, pool = (
            (previous.stream, previous.graph.pool()) if previous else (torch.cuda.Stream(), None)
        )
        sync_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        with (
            torch.cuda.stream(stream),
            warnings.catch_warnings(record=True, action="always") as log,
        ):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._compute_gradients()
            finally:
                torch.cuda.set_sync_debug_mode(sync_mode)
        torch.cuda.synchronize()
        memory_limit = _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]
        is_synchronous = any("called a synchronizing" in str(entry.message) for entry in log)
        if not is_synchronous and torch.cuda.max_memory_allocated() < memory_limit:
            graph = torch.cuda.CUDAGraph()
            # "thread_local", as the DataLoader's thread goes on pinning memory.
            context = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
            try:
                with torch.cuda.stream(stream), context:
                    self.outputs = self._compute_gradients()
                self.graph, self.stream = graph, stream
            except RuntimeError as error:
                warnings.warn(
                    f"CUDA graph capture failed, so steps run eagerly: {error}", stacklevel=2
                )
        return self._attach_gradients(*outputs)

    def replay(self, inputs: list[Tensor]) -> tuple[Tensor, Losses]:
        for static_input, tensor in zip(self.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return self._attach_gradients(*self.outputs)

    def _compute_gradients(self) -> tuple[Tensor, Losses, dict[str, Tensor]]:
        # New leaves: the parameters' own autograd nodes may belong to the default stream.
        leaves = {name: p.detach().requires_grad_() for name, p in self.trainable.items()}
        dtype, is_mixed = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with torch.autocast("cuda", dtype, is_mixed, cache_enabled=False):
            loss, terms = sum_losses(torch.func.functional_call(self, leaves))
        with torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        return (
            loss.detach(),
            {name: term.detach() for name, term in terms.items()},
            {name: g for name, g in zip(leaves, gradients, strict=True) if g is not None},
        )

    def _attach_gradients(
        self, loss: Tensor, terms: Losses, gradients: dict[str, Tensor]
    ) -> tuple[Tensor, Losses]:
        parameters = map(self.trainable.get, gradients)
        loss = _PrecomputedGradients.apply(loss, list(gradients.values()), *parameters)
        return loss, {name: term.clone() for name, term in terms.items()}


class _PrecomputedGradients(torch.autograd.Function):
    """Connects a loss to parameters, given its gradients. Both are copied out of the graph."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = torch.foreach.clone(gradients)  # another replay may precede `backward`
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch.foreach.mul(ctx.gradients, scale)
