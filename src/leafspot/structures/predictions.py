"""What a network predicts, for one image and for a padded batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from leafspot.images.conversion import Pixels, Size
from leafspot.images.packed_mask import PackedMask


class BoxPredictions(NamedTuple):
    """The scored boxes of one image.

    Attributes:
        boxes: (N, 4), float `xyxy`.
        scores: (N,), in [0, 1].
        labels: (N,), indices into `class_names`.

    Examples:
        >>> image = BoxPredictions(torch.rand(2, 4), torch.tensor([0.9, 0.2]), torch.arange(2))
        >>> image.select(image.scores > 0.5).labels
        tensor([0])
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    @classmethod
    def concatenate(cls, parts: Sequence[BoxPredictions]) -> BoxPredictions:
        """Return the rows of all `parts`, in order."""
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def split(self, row_counts: Sequence[int]) -> list[BoxPredictions]:
        """Return consecutive parts, with `row_counts` rows."""
        return list(
            map(BoxPredictions, *(column.split(row_counts) for column in self), strict=True)
        )

    def select(self, rows: Tensor | slice) -> BoxPredictions:
        """Return the rows that a mask, indices or a slice names."""
        return BoxPredictions(*(column[rows] for column in self))

    def to(self, device: torch.device | str) -> BoxPredictions:
        """Return the predictions on `device`."""
        return BoxPredictions(*(column.to(device) for column in self))


class PredictionBatch(NamedTuple):
    """The scored boxes of B images, padded to N rows: detections, or proposals with label 0.

    Attributes:
        boxes: (B, N, 4), float `xyxy`.
        scores: (B, N), in [0, 1].
        labels: (B, N), indices into `class_names`.
        is_valid: (B, N), false for padding and for suppressed rows, which may lie anywhere.

    Examples:
        >>> image = BoxPredictions(torch.rand(2, 4), torch.tensor([0.2, 0.9]), torch.arange(2))
        >>> batch = PredictionBatch.from_predictions([image, image.select(slice(1))])
        >>> [predictions.labels.tolist() for predictions in batch.to_list()]
        [[1, 0], [0]]
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    is_valid: Tensor

    @classmethod
    def from_predictions(cls, predictions: Sequence[BoxPredictions]) -> PredictionBatch:
        """Pad the predictions of each image."""
        columns = zip(*((*p, torch.ones_like(p.labels).bool()) for p in predictions), strict=True)
        return cls(*(pad_sequence(list(column), batch_first=True) for column in columns))

    def restrict_rows(self, mask: Tensor) -> PredictionBatch:
        """Return the batch with `is_valid` cleared where `mask` (B, N) is false."""
        return self._replace(is_valid=self.is_valid & mask)

    def compact_rows(self, count: int) -> PredictionBatch:
        """Return the first `count` valid rows of each image, padded with invalid ones."""
        positions = torch.ones_like(self.labels).cumsum(1)
        keys = positions.where(self.is_valid, positions + positions[:, -1:])
        rows = keys.topk(torch.sym_min(count, keys.shape[1]), largest=False).indices
        images = torch.arange(len(rows), device=rows.device)[:, None]
        return PredictionBatch(*(column[images, rows] for column in self))

    def to_list(self) -> list[BoxPredictions]:
        """Return the valid rows of each image, by descending score."""
        # Scores in bfloat16 often tie. ONNX's sort is always stable, and has no such option.
        options: dict[str, Any] = {} if torch.compiler.is_exporting() else {"stable": True}
        order = self.scores.sort(descending=True, **options).indices
        images, ranks = self.is_valid.gather(1, order).nonzero().unbind(1)
        rows = order[images, ranks]
        predictions = BoxPredictions(*(column[images, rows] for column in self[:3]))
        return predictions.split(self.is_valid.sum(1).tolist()) if len(order) > 1 else [predictions]


class Leaf(NamedTuple):
    """A leaf in a photo.

    Attributes:
        box: Float (4,), `xyxy` in pixels of the full-size photo.
        mask: The leaf's mask, or None if no segmenter ran, in which case the leaf fills `box`.

    Examples:
        >>> leaf = leafspot.Leaf(torch.tensor([0.0, 0, 20, 10]), None)
        >>> leaf.get_mask((4, 1), full_size=(40, 10)).tolist()
        [[True, True, False, False]]
    """

    box: Tensor
    mask: PackedMask | None

    def get_mask(self, size: Size, full_size: Size) -> Tensor:
        """Return the bool (H, W) mask in a photo of `full_size` that is resized to `size`."""
        if self.mask:
            return self.mask.unpack(size)
        mask = torch.zeros(size[::-1], dtype=torch.bool)
        mask[self._compute_slices(size, full_size)] = True
        return mask

    def get_masked_crop(self, pixels: Pixels, full_size: Size) -> Pixels:
        """Return the crop of `box` from the photo's `pixels`, at any scale, black off the leaf."""
        size = (pixels.shape[1], pixels.shape[0])
        slices = self._compute_slices(size, full_size)
        return pixels[slices] * self.get_mask(size, full_size).numpy()[slices][..., None]

    def _compute_slices(self, size: Size, full_size: Size) -> tuple[slice, slice]:
        corners = self.box.view(2, 2).numpy() * size / full_size
        start = corners[0].round().astype(int).clip(0, np.subtract(size, 1))
        end = np.maximum(corners[1].round().astype(int), start + 1)
        return slice(start[1], end[1]), slice(start[0], end[0])
