"""Capture and replay on a CPU, through a graph that repeats its recorded operators in Python."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from helpers import SHALLOW, make_test_trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from leafspot import CenterLossHead, ImprovedFasterRCNN
from leafspot.models.detection import cuda_graphs
from leafspot.structures import PackedBatch


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it is bound to the tensors that it saw, and skips all Python code."""

    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **kwargs or {})))
        return result

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        EmulatedGraph.replay_count += 1
        for operator, args, kwargs, result in self.calls:
            new_result = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(new_result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(model, graph, *_, **__):
    buffers = [buffer.clone() for buffer in model.buffers()]
    with graph:
        yield
    torch.foreach.copy_(list(model.buffers()), buffers)  # a real capture executes nothing


def fit_and_record_gradients(model, batches):
    def record_step(trainer, *_):
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        model.head.weight = np.float64(trainer.global_step < 3)

    gradients = []
    make_test_trainer(
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[LambdaCallback(on_before_optimizer_step=record_step)],
    ).fit(model, DataLoader(batches, None))
    return torch.stack(gradients)


def test_replays_match_eager_steps_through_accumulation_and_a_changed_setting(data, monkeypatch):
    batches = [next(iter(data.train_dataloader())) for _ in range(3)] * 4
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    eager = ImprovedFasterRCNN(data.class_names, **SHALLOW, width=8, hidden=8, head=CenterLossHead)
    eager.learning_rate = 1e-5
    captured = copy.deepcopy(eager)
    expected = fit_and_record_gradients(eager, batches)

    replacements = {
        "CUDAGraph": EmulatedGraph,
        "graph": partial(capture, captured),
        "stream": nullcontext,
        "mem_get_info": lambda: (1, 1),
    }
    for name in ("Stream", "synchronize", "get_sync_debug_mode", "set_sync_debug_mode"):
        replacements[name] = lambda *_: None
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(cuda_graphs, "_is_capturable", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "_EAGER_STEP_COUNT", 2)
    # Padding changes how ties break in sampling.
    monkeypatch.setattr(cuda_graphs, "_pad_targets", lambda targets: targets)
    actual = fit_and_record_gradients(captured, batches)
    assert EmulatedGraph.replay_count >= 2
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-3
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)


def test_padding_for_a_graph_leaves_the_proposal_losses_unchanged(data):
    model = ImprovedFasterRCNN(data.class_names, **SHALLOW, width=8, hidden=8)
    batch = PackedBatch.from_lists(*next(iter(data.train_dataloader())), 32)
    padded = cuda_graphs._pad_targets(batch.targets)
    assert padded.boxes.shape[1] == 128
    actual, expected = (model.losses(batch.images, targets) for targets in (padded, batch.targets))
    for name in ("proposal_score", "proposal_box", "context"):
        assert actual[name].item() == pytest.approx(expected[name].item(), rel=1e-4)
