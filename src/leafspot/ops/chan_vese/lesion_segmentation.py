"""The mask of each lesion, from its bounding box and the leaf that it lies on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched

import torch
from torch import Tensor

from leafspot.images.conversion import to_float
from leafspot.ops.chan_vese.convex import PyramidLevel, refine_contour, segment_two_phase
from leafspot.ops.colour import compute_vegetation_score, to_opponent_colours
from leafspot.ops.crops import Crop, compute_weighted_mean, resize_image, resize_map

type Boxes = dict[int, Sequence[float]]  # `xyxy`, by index among all the boxes of an image

_MIN_LEAF_OVERLAP = 0.25  # the fraction of a lesion's box that must lie on leaves
_COARSE_LEVEL, _FINE_LEVEL = PyramidLevel(32, 2.0, 3), PyramidLevel(96, 2.0, 3)
_LARGE_BOX_RATIO = 0.4  # to the square root of leaf area: a thin band needs the fine level
_MIN_VARIANCES = (1e-2, 1.5e-3, 1.5e-3)  # lightness varies most within healthy tissue
_CROP_MARGIN, _MIN_CROP_PADDING = 0.25, 2  # as a fraction of the box, and in pixels
_PRIOR_RADIUS = 0.75  # where the prior log odds are 0; the edge of the box is at 1
_OUTSIDE_PRIOR_SLOPE = 8.0  # the fall in log odds outside the box
_OUTLIER_SQUARED_DISTANCE = 12.0  # from the healthy colour, in units of `_MIN_VARIANCES`
_MAX_CENTRE_OUTLIERS, _MIN_BOX_OUTLIERS = 0.4, 0.05  # the fractions that identify a hollow box
_MIN_HEALTHY_PIXEL_COUNT = 30
_BATCH_SIZE = 64


def segment_lesions(
    image: Tensor, leaf_map: Tensor, boxes: Tensor
) -> dict[int, tuple[Crop, Tensor]]:
    """Segment the lesion in each box, within the leaf that overlaps the box most.

    A lesion is what differs from the tissue around its box, so it may be darker or lighter, and
    the two phases cannot swap for a small one.

    Args:
        image: (3, H, W), uint8 or float in [0, 1].
        leaf_map: Uint8 (H, W): 0 for background, else 1 + the index of a leaf.
        boxes: (N, 4), `xyxy` in pixels of `image`.

    Returns:
        A crop and the bool mask within it, by box index. Boxes off the leaves have none.
    """
    boxes_by_leaf: dict[int, Boxes] = defaultdict(dict)
    for index, box in enumerate(boxes.tolist()):
        overlaps = Crop.from_box(box, leaf_map.shape).extract(leaf_map).flatten().bincount()
        if overlaps[1:].sum() >= _MIN_LEAF_OVERLAP * overlaps.sum():
            boxes_by_leaf[int(overlaps[1:].argmax()) + 1][index] = box
    masks: dict[int, tuple[Crop, Tensor]] = {}
    for number, leaf_boxes in boxes_by_leaf.items():
        masks.update(_segment_on_leaf(image, leaf_map == number, leaf_boxes))
    return masks


def _segment_on_leaf(
    image: Tensor, leaf_mask: Tensor, boxes: Boxes
) -> Iterator[tuple[int, tuple[Crop, Tensor]]]:
    excluded = ~leaf_mask  # from the samples of healthy tissue
    max_coarse_size = _LARGE_BOX_RATIO * int(leaf_mask.count_nonzero()) ** 0.5
    indices_by_level = defaultdict(list)
    for index, box in boxes.items():
        Crop.from_box(box, leaf_mask.shape).extract(excluded).fill_(True)
        is_large = max(box[2] - box[0], box[3] - box[1]) > max_coarse_size
        indices_by_level[_FINE_LEVEL if is_large else _COARSE_LEVEL].append(index)
    healthy_colour = _estimate_healthy_colour(image, leaf_mask, excluded)
    for level, indices in indices_by_level.items():
        for batch in batched(indices, _BATCH_SIZE, strict=False):
            batch_boxes = [boxes[index] for index in batch]
            masks = _segment_batch(image, leaf_mask, excluded, healthy_colour, batch_boxes, level)
            yield from zip(batch, masks, strict=True)


def _estimate_healthy_colour(image: Tensor, leaf_mask: Tensor, excluded: Tensor) -> Tensor | None:
    """Return the median colour of the leaf outside the boxes, or else of its green pixels."""
    stride = max(max(leaf_mask.shape) // 256, 1)
    rgb, is_healthy = to_float(image[:, ::stride, ::stride]), ~excluded[::stride, ::stride]
    if is_healthy.sum() < _MIN_HEALTHY_PIXEL_COUNT:
        is_green = (compute_vegetation_score(rgb) > 0.99) & (rgb[1] > 1.1 * rgb[0])
        is_healthy = leaf_mask[::stride, ::stride] & is_green
    colours = to_opponent_colours(rgb)[:, is_healthy]
    return colours.median(1).values if colours.shape[1] >= _MIN_HEALTHY_PIXEL_COUNT else None


def _segment_batch(
    image: Tensor,
    leaf_mask: Tensor,
    excluded: Tensor,
    healthy_colour: Tensor | None,
    boxes: Sequence[Sequence[float]],
    level: PyramidLevel,
) -> list[tuple[Crop, Tensor]]:
    crops = [Crop.from_box(box, leaf_mask.shape, _CROP_MARGIN, _MIN_CROP_PADDING) for box in boxes]
    shape = (level.grid_size, level.grid_size)
    patches = torch.stack([resize_image(crop.extract(image), shape) for crop in crops])
    leaf_weights, excluded_weights = (
        torch.stack([resize_map(crop.extract(mask), shape) for crop in crops])
        for mask in (leaf_mask, excluded)
    )
    euclidean, chebyshev = torch.stack(
        [
            crop.compute_centre_distances(box, level.grid_size, image.device)
            for crop, box in zip(crops, boxes, strict=True)
        ],
        1,
    )
    outside_distance = (chebyshev - 1).clamp(min=0)
    inside_seed = torch.sigmoid(10 * (0.8 - euclidean)) * leaf_weights
    # Other lesions' boxes are poor samples of healthy tissue, but may be the only ones.
    outside_seed = (euclidean > 1) * (1 - 0.9 * excluded_weights)
    prior = _PRIOR_RADIUS - euclidean - _OUTSIDE_PRIOR_SLOPE * outside_distance
    colours, variances = to_opponent_colours(patches), patches.new_tensor(_MIN_VARIANCES)
    if healthy_colour is not None:
        # The box of a band along the leaf's edge is hollow: its centre is healthy tissue.
        deviations = (colours - healthy_colour[:, None, None]).square() / variances[:, None, None]
        outliers = torch.sigmoid(deviations.sum(1) - _OUTLIER_SQUARED_DISTANCE)
        box_weights = leaf_weights * (outside_distance == 0)
        is_hollow = (
            (compute_weighted_mean(outliers, inside_seed) < _MAX_CENTRE_OUTLIERS)
            & (compute_weighted_mean(outliers, box_weights) > _MIN_BOX_OUTLIERS)
        )[:, None, None]
        inside_seed = torch.where(is_hollow, box_weights * outliers, inside_seed)
        outside_seed = torch.where(
            is_hollow, outside_seed.maximum(box_weights) * (1 - inside_seed), outside_seed
        )
    seeds = torch.stack([inside_seed, outside_seed], 1)
    memberships = segment_two_phase(colours, variances, seeds, prior, [level])
    # Each box has a lesion: where the contour collapses for lack of contrast, use the seed.
    has_collapsed = memberships.sum((1, 2)) < 0.15 * inside_seed.sum((1, 2))
    memberships = torch.where(has_collapsed[:, None, None], inside_seed, memberships)
    return [
        (crop, refine_contour(membership, rgb, crop.extract(image)) & crop.extract(leaf_mask))
        for crop, rgb, membership in zip(crops, patches, memberships, strict=True)
    ]
