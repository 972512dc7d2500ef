"""Pool regions out of a feature pyramid.

Shapes: feature maps are (B, C, H, W), one for each level. R regions come as `boxes` (R, 4) in input
pixels, `image_indices` (R,) and `levels` (R,). The result is (R, output_size, output_size, C).
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag
from torchvision.ops import roi_pool

from leafspot.ops.constants import make_constant

_OUTSIDE_COORDINATE = -1e4


def roi_align(
    feature_maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    image_indices: Tensor,
    levels: Tensor,
    output_size: int,
    sampling_ratio: int = 2,
) -> Tensor:
    """Compute `torchvision.ops.roi_align(aligned=True)` for all levels, as one weighted gather.

    Each tap reads a contiguous row of channels, which a CPU does many times faster than
    torchvision's channel-by-channel loop.
    """
    channel_count = feature_maps[0].shape[1]
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in feature_maps]).float()
    shapes = make_constant((n for level in feature_maps for n in level.shape[2:]), levels).view(
        -1, 2
    )
    cell_counts = shapes.prod(1) * len(feature_maps[0])
    heights, widths = shapes[levels].unbind(1)
    offsets = (cell_counts.cumsum(0) - cell_counts)[levels] + image_indices * heights * widths

    x1, y1, x2, y2 = (boxes / make_constant(strides, boxes)[levels, None] - 0.5).unbind(1)
    columns, column_weights = _compute_taps(x1, x2, widths, output_size, sampling_ratio)
    rows, row_weights = _compute_taps(y1, y2, heights, output_size, sampling_ratio)
    rows = offsets[:, None, None] + rows * widths[:, None, None]

    shape = (-1, (2 * sampling_ratio) ** 2)
    indices = (rows[:, :, None, :, None] + columns[:, None, :, None, :]).view(shape)
    weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).view(shape)
    if torch.compiler.is_exporting() or table.is_mps:  # neither has a fast embedding_bag
        pooled = weights[:, None] @ embedding(indices, table)
    else:
        pooled = embedding_bag(indices, table, per_sample_weights=weights, mode="sum")
    return pooled.view(boxes.shape[0], output_size, output_size, channel_count)


def _compute_taps(
    starts: Tensor, ends: Tensor, cell_counts: Tensor, output_size: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return cells and linear weights along one axis, both (R, output_size, 2 × sampling_ratio)."""
    sample_count = output_size * sampling_ratio
    steps = (torch.arange(sample_count, device=starts.device).float() + 0.5) / sample_count
    positions = starts[:, None] + steps * (ends - starts)[:, None]
    last_cells = cell_counts[:, None] - 1
    scales = ((positions >= -1) & (positions <= last_cells + 1)).float() / sampling_ratio
    positions = positions.clamp(min=0).minimum(last_cells)
    cells = positions.long()
    fractions = positions - cells
    shape = (starts.shape[0], output_size, 2 * sampling_ratio)
    indices = torch.stack([cells, (cells + 1).minimum(last_cells)], dim=-1)
    weights = torch.stack([(1 - fractions) * scales, fractions * scales], dim=-1)
    return indices.view(shape), weights.view(shape)


def roi_max_pool(
    feature_maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    image_indices: Tensor,
    levels: Tensor,
    output_size: int,
) -> Tensor:
    """Compute the RoI max pooling of the original Faster R-CNN."""
    outputs = []
    for index, (features, stride) in enumerate(zip(feature_maps, strides, strict=True)):
        # Other levels' regions move outside the feature map, where they read nothing and give 0.
        level_boxes = boxes.where(levels[:, None] == index, _OUTSIDE_COORDINATE)
        regions = torch.cat([image_indices[:, None].to(boxes), level_boxes], dim=1)
        outputs.append(roi_pool(features.float(), regions, output_size, 1 / stride))
    return sum(outputs[1:], outputs[0]).permute(0, 2, 3, 1)
