"""Anchor grids, and the assignment of anchors to ground-truth boxes.

Shapes: B images, A anchors and G padded ground-truth boxes in an image, S anchor shapes in a cell,
C candidates and k choices for a box.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leafspot.ops.boxes import compute_box_centres, compute_box_sizes

_CELLS_PER_ANCHOR_SIDE = 3
_POSITIVES_PER_BOX = 9
_RANK_UNIT = 1 << 20  # priorities are integers, with this many steps from one rank to the next


def distribute_anchor_sizes(
    anchor_sizes: Sequence[Any], strides: Sequence[int]
) -> list[list[float]]:
    """Assign each size to the level with the nearest stride, unless they are listed by level."""
    if len(anchor_sizes) == 0:
        raise ValueError("anchor_sizes is empty.")
    if isinstance(anchor_sizes[0], Sequence):
        if len(anchor_sizes) != len(strides):
            raise ValueError(
                f"anchor_sizes={anchor_sizes} needs a list for each of the strides {strides}."
            )
        return [list(level) for level in anchor_sizes]
    levels: list[list[float]] = [[] for _ in strides]
    for size in anchor_sizes:
        distances = [abs(math.log(size / stride / _CELLS_PER_ANCHOR_SIDE)) for stride in strides]
        levels[distances.index(min(distances))].append(size)
    return levels


def make_anchor_shapes(anchor_sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """Return the (width, height) of every size at every height-to-width ratio, (S, 2)."""
    return torch.tensor([[s / r**0.5, s * r**0.5] for s in anchor_sizes for r in ratios])


class AnchorLevel(NamedTuple):
    """The anchors of one feature map, ordered by row, column and shape."""

    shapes: Tensor
    stride: int
    row_count: int
    column_count: int

    def make_boxes(self) -> Tensor:
        """Return the anchors, (row_count × column_count × S, 4)."""
        x, y = (
            (torch.arange(count, device=self.shapes.device).float() + 0.5) * self.stride
            for count in (self.column_count, self.row_count)
        )
        centres = torch.stack(torch.meshgrid(x, y, indexing="xy") * 2, -1).view(-1, 1, 4)
        return (centres + torch.cat([-self.shapes, self.shapes], 1) / 2).view(-1, 4)

    def find_candidates(self, centres: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices and costs, both (B, G, C), of the anchors in 3 × 3 cells by each box.

        The cost grows with the distance between the centres and the difference in shape.
        """

        def find_cells(axis: int, count: int) -> tuple[Tensor, Tensor]:
            centre = centres[..., axis, None]
            start = ((centre / self.stride).long() - 1).clamp(0, max(count - 3, 0))
            cells = start + torch.arange(min(count, 3), device=centres.device)
            return cells, ((cells.float() + 0.5) * self.stride - centre) / sizes[..., axis, None]

        (columns, dx), (rows, dy) = find_cells(0, self.column_count), find_cells(1, self.row_count)
        cells = (rows[..., None] * self.column_count + columns[..., None, :]).flatten(2)
        indices = cells[..., None] * len(self.shapes) + torch.arange(
            len(self.shapes), device=cells.device
        )
        distances = dy[..., None].hypot(dx[..., None, :]).flatten(2)
        shape_costs = torch.hypot(*(self.shapes / sizes[..., None, :]).log().unbind(-1))
        return indices.flatten(2), (2 * distances[..., None] + shape_costs[..., None, :]).flatten(2)


def assign_anchors(
    levels: Sequence[AnchorLevel], gt_boxes: Tensor, is_valid: Tensor
) -> tuple[Tensor, Tensor]:
    """Choose k anchors for each of `gt_boxes` (B, G, 4), where `is_valid` (B, G) is true.

    Anchors are ranked by cost, with no IoU threshold, so a box of any size has positives.

    Returns:
        Indices into the concatenated levels, and whether each anchor is assigned to that box.
        Both are (B, G, k). No anchor is assigned twice.
    """
    centres, sizes = compute_box_centres(gt_boxes), compute_box_sizes(gt_boxes).clamp(min=1)
    anchor_count, candidates = 0, []
    for level in levels:
        indices, costs = level.find_candidates(centres, sizes)
        candidates.append((indices.add_(anchor_count), costs))
        anchor_count += level.row_count * level.column_count * len(level.shapes)
    indices, costs = (torch.cat(column, 2) for column in zip(*candidates, strict=True))
    costs, order = costs.topk(min(_POSITIVES_PER_BOX, costs.shape[2]), largest=False)
    choices = indices.gather(2, order)
    return choices, _resolve_conflicts(choices, costs, is_valid, anchor_count)


def _resolve_conflicts(
    choices: Tensor, costs: Tensor, is_valid: Tensor, anchor_count: int
) -> Tensor:
    """Assign each anchor in `choices` to the box that ranks it highest, and return that mask.

    In each round, a box without an anchor ranks its next choice just behind the first choices.
    """
    anchors, choice_count = choices.flatten(1), choices.shape[2]
    slots = torch.arange(anchors.shape[1], device=choices.device).view(-1, choice_count)
    ranks = slots[0] + (costs / 8).sigmoid() + choice_count * ~is_valid[..., None]
    keys = (ranks * _RANK_UNIT).long() * slots.numel() + slots  # unique, so that none tie
    min_keys, is_assigned = keys.new_empty(len(keys), anchor_count), torch.ones_like(keys).bool()
    for rank in range(choice_count):
        promoted_keys = (_RANK_UNIT + rank) * slots.numel() + slots[:, rank]
        keys[..., rank] = promoted_keys.where(is_valid & ~is_assigned.any(2), keys[..., rank])
        min_keys.scatter_reduce_(1, anchors, keys.flatten(1), "amin", include_self=False)
        is_assigned = min_keys.gather(1, anchors).view_as(keys) == keys
    return is_assigned & is_valid[..., None]
