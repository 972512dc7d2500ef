import copy

import pytest
import torch
from torch import nn

from leafspot.models.muon import MuonAdamW, orthogonalise_matrices


def test_orthogonalising_matches_the_iteration_on_singular_values():
    matrices = [torch.randn(shape) * 1e-3 for shape in [(6, 40), (30, 6), (9, 9)]]
    for matrix, actual in zip(matrices, orthogonalise_matrices(matrices), strict=True):
        left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
        values /= values.norm(4)
        for _ in range(4):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(actual.double(), left * values @ right, atol=2e-3, rtol=0)
    assert not orthogonalise_matrices([torch.zeros(3, 5)])[0].any()


def test_only_the_listed_parameters_leave_adamw_and_the_state_resumes():
    def run_step(layer, optimiser):
        for parameter in layer.parameters():
            parameter.grad = gradients[parameter.shape].clone()
        optimiser.step()

    def make_optimiser(layer):
        return MuonAdamW([{"params": layer.parameters(), "muon_indices": [0]}], 0.1, weight_decay=0)

    layer = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
    reference, optimiser = copy.deepcopy(layer), make_optimiser(layer)
    gradients = {p.shape: torch.randn_like(p) for p in layer.parameters()}
    initial_weight = layer.weight.detach().clone()
    run_step(layer, optimiser)
    run_step(reference, torch.optim.AdamW(reference.parameters(), 0.1, weight_decay=0))
    torch.testing.assert_close(layer.bias, reference.bias)
    update = (initial_weight - layer.weight.detach()).flatten(1)
    assert torch.linalg.svdvals(update).tolist() == pytest.approx([0.1 * 0.2 * 6] * 6, rel=0.35)
    assert torch.cosine_similarity(update, layer.weight.grad.flatten(1)).min() > 0.7

    resumed_optimiser = make_optimiser(resumed := copy.deepcopy(layer))
    resumed_optimiser.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    gradients = {shape: torch.randn(shape) for shape in gradients}
    run_step(layer, optimiser)
    run_step(resumed, resumed_optimiser)
    torch.testing.assert_close(resumed.state_dict(), layer.state_dict())
