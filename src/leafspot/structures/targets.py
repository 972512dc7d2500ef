"""Ground truth in the form that losses and metrics take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class DetectionTarget(NamedTuple):
    """One image's lesions, and the regions that count neither as lesions nor as background.

    Attributes:
        boxes: (G, 4), float `xyxy`.
        labels: (G,), indices into `class_names`.
        ignored_boxes: (I, 4).
        ignored_labels: (I,).

    Examples:
        >>> target = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([1])}
        >>> DetectionTarget.from_dict(target).labels
        tensor([1])
    """

    boxes: Tensor
    labels: Tensor
    ignored_boxes: Tensor
    ignored_labels: Tensor

    @classmethod
    def from_dict(cls, target: Mapping[str, Tensor]) -> DetectionTarget:
        """Convert a torchvision-style target: `boxes`, `labels` and, optionally, `iscrowd`."""
        boxes = target["boxes"].as_subclass(Tensor).float().reshape(-1, 4)
        labels = target["labels"].long()
        is_ignored = target.get("iscrowd", torch.zeros_like(labels)).bool()
        return cls(boxes[~is_ignored], labels[~is_ignored], boxes[is_ignored], labels[is_ignored])


class TargetBatch(NamedTuple):
    """The ground truth of B images, padded with zeros to G boxes and I ignored boxes (1 or more).

    Attributes:
        boxes: (B, G, 4), float `xyxy`.
        labels: (B, G), indices into `class_names`.
        is_valid: (B, G), false for padding.
        ignored_boxes: (B, I, 4). Their padding has no area, so it needs no mask.

    Examples:
        >>> boxes, labels = torch.tensor([[0.0, 0, 9, 9], [5, 5, 20, 20]]), torch.tensor([1, 0])
        >>> targets = [{"boxes": boxes[:count], "labels": labels[:count]} for count in (2, 0)]
        >>> TargetBatch.from_targets([DetectionTarget.from_dict(t) for t in targets]).is_valid
        tensor([[ True,  True],
                [False, False]])
    """

    boxes: Tensor
    labels: Tensor
    is_valid: Tensor
    ignored_boxes: Tensor

    @classmethod
    def from_targets(cls, targets: Sequence[DetectionTarget]) -> TargetBatch:
        """Pad one target for each image."""

        def pad_column(column: Sequence[Tensor], value: float = 0) -> Tensor:
            # One more entry, dropped afterwards, keeps the padded length above 0.
            extra = column[0].new_zeros(1, *column[0].shape[1:])
            return pad_sequence([*column, extra], batch_first=True, padding_value=value)[:-1]

        boxes, labels, ignored_boxes, _ = zip(*targets, strict=True)
        padded_labels = pad_column(labels, -1)
        return cls(
            pad_column(boxes), padded_labels.relu(), padded_labels >= 0, pad_column(ignored_boxes)
        )
