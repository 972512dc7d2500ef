"""Generalised IoU loss (Rezatofighi et al., CVPR 2019)."""

from torch import Tensor, nn

from leafspot.ops.boxes import compute_box_areas, compute_intersection

_EPSILON = 1e-7


class GIoULoss(nn.Module):
    """One minus the generalised IoU of each pair of boxes: two (..., 4) tensors give (...).

    It equals torchvision's function, whose boolean indexing would wait for the GPU.

    Examples:
        >>> GIoULoss()(torch.tensor([0.0, 0, 1, 1]), torch.tensor([3.0, 0, 4, 1]))
        tensor(1.5000)
    """

    def forward(self, boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        intersection = compute_intersection(boxes, gt_boxes)
        union = compute_box_areas(boxes) + compute_box_areas(gt_boxes) - intersection
        hull = (boxes.maximum(gt_boxes)[..., 2:] - boxes.minimum(gt_boxes)[..., :2]).unbind(-1)
        hull_area = hull[0] * hull[1]
        return 1 - intersection / (union + _EPSILON) + (hull_area - union) / (hull_area + _EPSILON)
