import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from leafspot.ops.anchors import (
    AnchorLevel,
    assign_anchors,
    distribute_anchor_sizes,
    make_anchor_shapes,
)
from leafspot.ops.boxes import compute_box_centres, compute_iou

STRIDES = [8, 16, 32]
LEVELS = [
    AnchorLevel(make_anchor_shapes(sizes, [0.5, 1, 2]), stride, 256 // stride, 320 // stride)
    for sizes, stride in zip([[12, 24], [48], [96, 192]], STRIDES, strict=True)
]
ANCHORS = torch.cat([level.make_boxes() for level in LEVELS])


def assign_single_image(gt_boxes):
    choices, is_assigned = assign_anchors(
        LEVELS, gt_boxes[None], torch.ones(1, len(gt_boxes)).bool()
    )
    return choices[is_assigned], is_assigned.nonzero()[:, 1]


def rank_anchors_by_loop(x1, y1, x2, y2):
    """Return the (cost, index) of the best nine anchors in the 3 x 3 cells around a box."""
    x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    candidates, offset = [], 0
    for shapes, stride, row_count, column_count in LEVELS:
        top = min(max(int(y / stride) - 1, 0), row_count - 3)
        left = min(max(int(x / stride) - 1, 0), column_count - 3)
        for row in range(top, top + 3):
            for column in range(left, left + 3):
                dx, dy = (column + 0.5) * stride - x, (row + 0.5) * stride - y
                for shape, (w, h) in enumerate(shapes.tolist()):
                    cost = 2 * math.hypot(dx / width, dy / height)
                    cost += math.hypot(math.log(w / width), math.log(h / height))
                    index = offset + (row * column_count + column) * len(shapes) + shape
                    candidates.append((cost, index))
        offset += row_count * column_count * len(shapes)
    return sorted(candidates)[:9]


def assign_anchors_by_loop(gt_boxes):
    """Return the index of the box of each assigned anchor."""
    claims = {
        (box, rank): (rank + 1 / (1 + math.exp(-cost / 8)), box, anchor)
        for box, corners in enumerate(gt_boxes.tolist())
        for rank, (cost, anchor) in enumerate(rank_anchors_by_loop(*corners))
    }
    unassigned = set()
    for rank in range(9):
        for box in unassigned:
            claims[box, rank] = (1 + rank / 100, *claims[box, rank][1:])
        assignment = {anchor: box for _, box, anchor in sorted(claims.values(), reverse=True)}
        unassigned = set(range(len(gt_boxes))) - set(assignment.values())
    return assignment


def test_sizes_are_assigned_to_the_nearest_stride():
    assert distribute_anchor_sizes([4, 24, 48, 500], STRIDES) == [[4, 24], [48], [500]]


def test_anchors_are_ordered_by_row_column_and_shape():
    anchors = AnchorLevel(torch.tensor([[2.0, 4], [8, 8]]), 8, 2, 3).make_boxes()
    assert anchors[[0, 1, 2, 6]].tolist() == [
        [3, 2, 5, 6],
        [0, 0, 8, 8],
        [11, 2, 13, 6],
        [3, 10, 5, 14],
    ]


def test_batched_assignment_matches_a_loop_over_images():
    generator = torch.Generator().manual_seed(0)  # costs within rounding error could swap ranks
    corners = (
        torch.rand(3, 150, 2, generator=generator) * torch.tensor([40, 200, 200])[:, None, None]
    )
    gt_boxes = torch.cat(
        [corners, corners + 4 + 20 * torch.rand(3, 150, 2, generator=generator)], 2
    )
    counts = torch.tensor([150, 20, 0])  # the padding holds plausible boxes
    choices, is_assigned = assign_anchors(LEVELS, gt_boxes, torch.arange(150) < counts[:, None])
    for image, count in enumerate(counts):
        anchors, boxes = choices[image, is_assigned[image]], is_assigned[image].nonzero()[:, 0]
        expected = assign_anchors_by_loop(gt_boxes[image, :count])
        assert sorted(zip(anchors.tolist(), boxes.tolist(), strict=True)) == sorted(
            expected.items()
        )


@given(st.floats(4, 320), st.floats(4, 256), st.floats(0, 1), st.floats(0, 1))
def test_any_box_has_an_overlapping_anchor(width, height, relative_x, relative_y):
    x, y = relative_x * (320 - width), relative_y * (256 - height)
    gt_boxes = torch.tensor([[x, y, x + width, y + height]])
    anchor_indices, _ = assign_single_image(gt_boxes)
    assert compute_iou(ANCHORS[anchor_indices], gt_boxes).max() > 0


def test_crowded_tiny_boxes_each_keep_an_anchor():
    corners = torch.cartesian_prod(torch.arange(0.0, 160, 7), torch.arange(0.0, 160, 7))
    gt_boxes = torch.cat([corners, corners + 4], 1)
    anchor_indices, gt_indices = assign_single_image(gt_boxes)
    assert len(anchor_indices.unique()) == len(anchor_indices)
    assert len(gt_indices.unique()) == len(gt_boxes)
    assert compute_box_centres(ANCHORS[anchor_indices] - gt_boxes[gt_indices]).abs().max() <= 12
