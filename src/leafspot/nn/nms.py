"""Non-maximum suppression of padded batches. Shapes: B images, N boxes in an image."""

import torch
from torchvision.ops import batched_nms, nms

from leafspot.ops.boxes import compute_box_areas, compute_intersection
from leafspot.structures import PredictionBatch

_CLUSTER_ITERATIONS = 8
_MAX_PAIR_COUNT = 1 << 26


class NMS(torch.nn.Module):
    """Greedy non-maximum suppression within each image and class.

    Examples:
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10]])
        >>> image = leafspot.BoxPredictions(boxes, torch.tensor([0.6, 0.9]), torch.tensor([0, 0]))
        >>> NMS()(PredictionBatch.from_predictions([image]), iou_threshold=0.4).is_valid
        tensor([[False,  True]])
    """

    def forward(self, predictions: PredictionBatch, iou_threshold: float) -> PredictionBatch:
        """Suppress duplicate boxes.

        Args:
            predictions: N boxes for each of B images, in any order.
            iou_threshold: The model's `nms_iou`. Boxes with a higher IoU are duplicates.

        Returns:
            The same batch, with `is_valid` cleared for the duplicates. A subclass may also change
            scores and boxes: the caller sorts the valid rows afterwards.
        """
        is_gpu_batch = predictions.boxes.is_cuda and len(predictions.boxes) > 1
        if is_gpu_batch and (result := apply_batched_nms(predictions, iou_threshold)):
            return result
        is_kept = torch.zeros_like(predictions.is_valid)
        # torchvision's kernel has no batch dimension, and is quadratic in the number of boxes.
        for index, is_valid in enumerate(predictions.is_valid):
            rows = is_valid.nonzero()[:, 0]
            boxes, scores, labels = (column[index, rows] for column in predictions[:3])
            if torch.compiler.is_exporting():  # batched_nms branches on the number of boxes
                label_offset = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
                kept = nms(boxes + labels[:, None] * label_offset, scores, iou_threshold)
            else:
                kept = batched_nms(boxes, scores, labels, iou_threshold)
            is_kept[index, rows[kept]] = True
        return predictions._replace(is_valid=is_kept)


def apply_cluster_nms(
    predictions: PredictionBatch, iou_threshold: float, until_converged: bool = False
) -> PredictionBatch:
    """Apply NMS to a whole batch at once, to boxes that are sorted by descending score.

    This is Cluster-NMS (Zheng et al., 2020), in O(B N²) memory. By default it reads no value on
    the host, ignores labels, and equals `NMS` unless more than 8 boxes form a chain in which each
    overlaps the next. With `until_converged` it always equals `NMS`.
    """
    # With each coordinate contiguous in memory, a CPU vectorises the pairwise operations.
    boxes, is_kept = predictions.boxes.mT.contiguous().mT, predictions.is_valid
    areas = compute_box_areas(boxes) * (iou_threshold / (1 + iou_threshold))
    overlaps = compute_intersection(boxes[:, :, None], boxes[:, None])
    # IoU > iou_threshold, rearranged so that it needs no further (B, N, N) tensor.
    overlaps.sub_(areas[:, :, None]).gt_(areas[:, None]).triu_(1)
    if until_converged:
        overlaps.mul_(predictions.labels[:, :, None] == predictions.labels[:, None])
    with torch.autocast(boxes.device.type, enabled=False):  # which would copy `overlaps` each time
        while True:
            for _ in range(_CLUSTER_ITERATIONS):
                previous, suppressor_counts = is_kept, is_kept[:, None].to(overlaps) @ overlaps
                is_kept = predictions.is_valid & (suppressor_counts[:, 0] == 0)
            if not until_converged or torch.equal(previous, is_kept):
                return predictions._replace(is_valid=is_kept)


def apply_batched_nms(predictions: PredictionBatch, iou_threshold: float) -> PredictionBatch | None:
    """Return the result of `NMS` with no loop over images, or None if it needs too much memory."""
    image_count, row_count = len(predictions.scores), int(predictions.is_valid.sum(1).max())
    if image_count * row_count**2 > _MAX_PAIR_COUNT:
        return None
    scores = predictions.scores.where(predictions.is_valid, -torch.inf)
    rows = scores.argsort(descending=True, stable=True)[:, :row_count]
    images = torch.arange(image_count, device=rows.device)[:, None]
    ordered = PredictionBatch(*(column[images, rows] for column in predictions))
    is_kept = apply_cluster_nms(ordered, iou_threshold, until_converged=True).is_valid
    return predictions._replace(is_valid=predictions.is_valid.scatter(1, rows, is_kept))
