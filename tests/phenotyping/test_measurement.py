"""Areas on a grid of 10 x 4 cells, against values worked by hand."""

import math
from pathlib import Path

import pytest
import torch

from leafspot import Leaf
from leafspot.ops.crops import Crop
from leafspot.phenotyping.measurement import make_leaf_map, measure_leaves

CLASS_NAMES = ["blight", "rust"]
LEAF_MAP = torch.tensor([[1, 1, 1, 1, 1, 2, 2, 0, 0, 0]] * 4, dtype=torch.uint8)  # 20 and 8 cells
LEAF_BOXES = torch.tensor([[0.0, 0, 5, 4], [5, 0, 7, 4]])


def make_lesion(box, label):
    return Crop(*box), torch.ones(Crop(*box).shape, dtype=torch.bool), label


def measure_lesions(*lesions, size=(10, 4), leaf_map=LEAF_MAP, pixels_per_mm=None):
    return measure_leaves(
        Path("a.jpg"), size, leaf_map, LEAF_BOXES, lesions, CLASS_NAMES, pixels_per_mm
    )


def test_measure_leaves_reports_each_leaf_and_their_total():
    diagonal = (Crop(5, 0, 7, 2), torch.eye(2, dtype=torch.bool), 0)
    result = measure_lesions(make_lesion((0, 0, 2, 2), 1), diagonal, make_lesion((3, 3, 4, 4), 1))
    assert [(leaf.leaf_area, leaf.percent) for leaf in result.leaves] == [(20, 25), (8, 25)]
    assert result.leaves[0].lesion_sizes == {"blight": [], "rust": [4, 1]}
    assert (result.leaf_area, result.lesion_sizes) == (28, {"blight": [2], "rust": [4, 1]})
    assert result.percent_by_class == pytest.approx({"blight": 200 / 28, "rust": 500 / 28})
    assert result.lesion_labels[0].tolist() == [1, 1, -1, -1, -1, 0, -1, -1, -1, -1]
    assert torch.equal(result.leaf_mask, LEAF_MAP > 0)


def test_measure_leaves_counts_overlap_for_first_lesion():
    lesions = [((0, 0, 2, 2), 1), ((1, 0, 4, 2), 0), ((0, 0, 1, 1), 0)]
    result = measure_lesions(*(make_lesion(*lesion) for lesion in lesions))
    assert result.lesion_sizes == {"blight": [4], "rust": [4]}


def test_measure_leaves_splits_lesion_between_leaves_and_omits_background():
    result = measure_lesions(make_lesion((4, 0, 9, 1), 1), make_lesion((8, 2, 10, 4), 0))
    assert [leaf.lesion_sizes["rust"] for leaf in result.leaves] == [[1], [2]]
    assert result.counts()["blight"] == 0 and result.lesion_mask.sum() == 3


@pytest.mark.parametrize(("scale", "unit", "cell_area"), [(None, "px", 9), (2, "mm2", 2.25)])
def test_measure_leaves_scales_areas_to_full_size(scale, unit, cell_area):
    result = measure_lesions(make_lesion((0, 0, 2, 2), 1), size=(30, 12), pixels_per_mm=scale)
    assert (result.unit, result.leaf_area) == (unit, 28 * cell_area)
    assert result.lesion_sizes["rust"] == [4 * cell_area] and result.leaves[0].percent == 20


def test_measure_leaves_omits_empty_leaves():
    (leaf,) = measure_lesions(leaf_map=LEAF_MAP * (LEAF_MAP == 2)).leaves
    assert leaf.box.tolist() == [5, 0, 7, 4] and leaf.percent == 0
    result = measure_lesions(make_lesion((0, 0, 2, 2), 1), leaf_map=LEAF_MAP * 0)
    assert math.isnan(result.percent) and not result.leaf_found


def test_make_leaf_map_assigns_overlap_to_first_leaf():
    leaves = [Leaf(torch.tensor(box), None) for box in ([0.0, 0, 10, 8], [6.0, 0, 14, 8])]
    assert torch.equal(make_leaf_map(leaves, (10, 4), (20, 8)), LEAF_MAP)
