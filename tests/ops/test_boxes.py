import math

import torch

from leafspot.ops.boxes import clip_boxes, compute_coverage, decode_boxes


def test_decode_matches_a_worked_example():
    deltas = torch.tensor([0.5, -1, math.log(2), 0])
    assert decode_boxes(deltas, torch.tensor([10.0, 10, 20, 14])).tolist() == [10, 6, 30, 10]


def test_each_box_is_clipped_to_its_image():
    boxes = torch.tensor([-5.0, 5, 50, 50]).expand(2, 1, 4)
    clipped = clip_boxes(boxes, torch.tensor([[40, 60], [60, 30]]))
    assert clipped.tolist() == [[[0, 5, 40, 50]], [[0, 5, 50, 30]]]


def test_coverage_is_the_largest_fraction_in_one_region():
    boxes, regions = torch.tensor([[0.0, 0, 10, 10]]), torch.zeros(2, 100, 4)
    regions[0, 0], regions[0, 99] = torch.tensor([[0, 0, 3, 10], [6, -5, 20, 20]])
    torch.testing.assert_close(compute_coverage(boxes, regions), torch.tensor([[0.4], [0]]))
    assert compute_coverage(boxes, regions[0, :0]).tolist() == [0]
