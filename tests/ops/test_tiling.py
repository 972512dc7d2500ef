from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from leafspot import NMS
from leafspot.ops.boxes import compute_iou
from leafspot.ops.tiling import compute_pass_sizes, compute_tile_spans, detect_in_tiles
from leafspot.structures import BoxPredictions


def find_bright_blobs(images):
    """A perfect detector, which also reports the fragments that a tile's edge cuts off."""
    results = []
    for image in images:
        assert max(image.shape[1:]) <= 256
        blobs = ndimage.find_objects(ndimage.label(image[0].numpy() > 127)[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in blobs]).reshape(-1, 4)
        results.append(
            BoxPredictions(boxes.float(), torch.ones(len(boxes)), torch.zeros(len(boxes)).long())
        )
    return results


@given(st.integers(1, 5000), st.integers(32, 700))
def test_tiles_cover_the_image_and_overlap(length, tile_size):
    tiles = compute_tile_spans(length, tile_size)
    assert (tiles[0].start, tiles[-1].end) == (0, length)
    for a, b in zip(tiles, tiles[1:], strict=False):  # noqa: RUF007
        assert a.end - b.start >= 0.2 * tile_size - 1
        assert b.start < a.core_end == b.core_start < a.end


def test_passes_run_from_full_scale_to_one_tile():
    assert compute_pass_sizes(400, 512) == [400]
    assert compute_pass_sizes(2000, 512) == [2000, 512]
    assert compute_pass_sizes(8192, 512) == [8192, 2048, 512]


@pytest.mark.parametrize("size", [(1400, 900), (300, 280), (2500, 700)])
def test_each_lesion_is_counted_once_at_any_size_and_position(size):
    rng = np.random.default_rng(0)
    image, gt_boxes = torch.zeros(3, size[1], size[0], dtype=torch.uint8), []
    for side_length in [250, 160, 100, 70, 64, 55, 51, 45, 38, *rng.integers(4, 60, 600)]:
        x, y = (int(rng.integers(0, length - side_length)) for length in size)
        if not image[
            0, max(y - 24, 0) : y + side_length + 24, max(x - 24, 0) : x + side_length + 24
        ].any():
            image[:, y : y + side_length, x : x + side_length] = 255
            gt_boxes.append([x, y, x + side_length, y + side_length])
    predictions = detect_in_tiles(find_bright_blobs, image, 256, partial(NMS(), iou_threshold=0.4))
    assert len(predictions.boxes) == len(gt_boxes)
    assert (
        compute_iou(torch.tensor(gt_boxes).float()[:, None], predictions.boxes).amax(1).min() > 0.8
    )
