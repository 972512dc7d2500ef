"""Rank & Sort loss (Oksuz et al., ICCV 2021).

Shapes: P positives, N logits, C channels of weights, L = log2(P) levels.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from leafspot.losses.stage import Positives, StageLoss

_IOU_TOLERANCE = 1e-3
_MAX_LOGIT = 6e4  # an infinite logit would turn the cumulative sums into NaN
_EPSILON = 1e-6


class RankSortLoss(StageLoss):
    """Ranks positives above negatives, and sorts the positives by their targets.

    From Oksuz et al., "Rank & Sort Loss for Object Detection and Instance Segmentation", ICCV 2021.
    The value and the paper's hand-defined gradient are exact. P positives among N logits take
    O(P log² P + N log P) time and O(P log P + N) memory.

    Args:
        delta: Half the width of the ramp that smooths each comparison; 0 makes it a step.

    Raises:
        ValueError: If `delta` is negative.

    Examples:
        >>> RankSortLoss()(torch.tensor([0.0, 2.0]), torch.tensor([0.9, 0.0]))
        tensor(0.6667)
    """

    rpn_weight = 0.2

    def __init__(self, delta: float = 0.5) -> None:
        super().__init__()
        if not delta >= 0:
            raise ValueError(f"delta must be 0 or more, not {delta}.")
        self.delta = delta

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            logits: Of any shape.
            targets: Of the same shape. A value in (0, 1] marks a positive with that IoU, 0 a
                negative, and a value below 0 is ignored.

        Returns:
            A scalar, which is 0 without positives.

        Raises:
            ValueError: If the shapes differ, or a target is above 1.
        """
        if logits.shape != targets.shape:
            raise ValueError(
                f"logits {tuple(logits.shape)} and targets {tuple(targets.shape)} "
                "must have the same shape."
            )
        if (targets > 1 + _IOU_TOLERANCE).any():
            raise ValueError(f"targets must be at most 1, as IoUs are, not {targets.max():g}.")
        indices = (targets.flatten() > 0).nonzero()[:, 0]
        # One slot of padding keeps the positives from being empty.
        positives = (pad(values.flatten()[indices], (0, 1)) for values in (logits, targets))
        loss = self._compute_loss(logits, targets, *positives)
        # Comparisons would skip a NaN, and hide that training has diverged.
        return loss.masked_fill(logits.isnan().any() | targets.isnan().any(), torch.nan)

    def compute_terms(
        self, logits: Tensor, targets: Tensor, positives: Positives
    ) -> tuple[Tensor, Tensor]:
        """Return this loss, and a score-weighted box loss that is rescaled to the same value."""
        score_loss = self._compute_loss(logits, targets, positives.logits, positives.targets)
        box_loss = positives.average_box_losses(positives.logits.detach().sigmoid())
        return score_loss, box_loss * (score_loss / box_loss.clamp(min=1e-12)).detach()

    def _compute_loss(
        self, logits: Tensor, targets: Tensor, positive_logits: Tensor, positive_targets: Tensor
    ) -> Tensor:
        """Compute the loss with fixed shapes. A positive whose target is 0 is padding."""
        ious, order = positive_targets.flatten().sort()
        # Padding sorts first, and there cannot be more positives than logits.
        ious, order = _to_float64(ious[-logits.numel() :]), order[-logits.numel() :]
        scores, weights = _attach_unit_weights(positive_logits.flatten()[order], ious > 0)
        ramps = _Ramps(scores, self.delta)

        # Each count is of the logits that rank above a positive.
        (negative_count,) = ramps.sum_all(*_attach_unit_weights(logits, targets == 0))
        channels = torch.cat([weights, weights.detach() * (1 - ious)])
        worse_count, worse_loss = ramps.sum_prefixes(channels, torch.searchsorted(ious, ious))
        with torch.no_grad():
            rank, total_loss = ramps.sum_all(scores, channels).clamp(min=0)
            rank = rank.clamp(min=_EPSILON)
            better_loss = (total_loss - worse_loss) / (rank - worse_count).clamp(min=_EPSILON)
            sorting_error = (worse_loss - worse_count * better_loss) / rank

        # An error is proportional to the weights of the logits that cause it. Its gradient thus
        # goes to them in the paper's proportions, and with the opposite sign to the positive.
        errors = negative_count / (rank + negative_count.detach())
        errors = errors + worse_count * sorting_error / worse_count.detach().clamp(min=_EPSILON)
        loss = (errors * (2 - weights) * (ious > 0)).sum() / (ious > 0).sum().clamp(min=1)
        return loss.to(torch.promote_types(logits.dtype, torch.float32)).to(logits.device)


def _to_float64(values: Tensor) -> Tensor:
    """Cumulative sums cancel in float32. Apple's GPUs have no float64, so they use the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def _attach_unit_weights(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return detached scores (N,), and weights (1, N) whose value and derivative are `mask`."""
    logits = logits.flatten().clamp(-_MAX_LOGIT, _MAX_LOGIT)
    weights = (logits - logits.detach()).add_(1).mul_(mask.flatten().to(logits))
    return _to_float64(logits.detach()), _to_float64(weights)[None]


class _Ramps:
    """For each positive, weighted sums of H(value - its score), without the matrix of all pairs.

    H rises from 0 to 1 between two edges, at the score ± `delta`. A sum therefore follows from the
    totals of weight and of weight × value beyond each edge.
    """

    def __init__(self, scores: Tensor, delta: float) -> None:
        self.scores, self.delta = scores, delta
        self.edges, order = torch.cat([scores - delta, scores + delta]).sort()
        self.first_buckets = order.argsort() + 1  # the bucket just beyond each edge, (2P,)

    def sum_all(self, values: Tensor, weights: Tensor) -> Tensor:
        """Sum over all `values` (N,), with `weights` (C, N). The result is (C, P)."""
        buckets = self._find_buckets(values).expand_as(weights)
        zeros = weights.new_zeros(len(weights), len(self.edges) + 1)
        totals = torch.cat([zeros.scatter_add(1, buckets, w) for w in (weights, weights * values)])
        return self._integrate_tails(totals.flip(1).cumsum(1).flip(1)[:, self.first_buckets])

    def sum_prefixes(self, weights: Tensor, lengths: Tensor) -> Tensor:
        """Sum over the first `lengths` (P,) positives, with `weights` (C, P). The result is (C, P).

        It is a merge-sort tree: level l holds sorted blocks of 2^l positives, and a prefix is one
        block for each set bit of its length.
        """
        indices = torch.arange(len(lengths), device=lengths.device)
        levels, bucket_count = indices[: len(indices).bit_length(), None], len(self.edges) + 1
        buckets = torch.bucketize(self.scores, self.edges, right=True)
        keys, order = ((indices >> levels) * bucket_count + buckets).sort()
        moments = torch.cat([weights, weights * self.scores])[:, None].expand(-1, len(levels), -1)
        cumulative = pad(moments.take_along_dim(order[None], 2).cumsum(2), (1, 0))

        blocks = lengths.repeat(2) >> levels
        ends = blocks << levels
        starts = torch.searchsorted(keys, (blocks - 1) * bucket_count + self.first_buckets)
        bounds = torch.cat([starts.where(blocks % 2 == 1, ends), ends], 1)
        at_starts, at_ends = cumulative.take_along_dim(bounds[None], 2).sum(1).tensor_split(2, 1)
        return self._integrate_tails(at_ends - at_starts)

    def _find_buckets(self, values: Tensor) -> Tensor:
        """Return `bucketize(values, edges, right=True)`, mostly by lookup in a fine uniform grid.

        Only values that share a cell with an edge need the binary search. The others search for a
        constant, which a CPU's branch predictor makes ten times faster.
        """
        cell_count = min(len(values), 64 * len(self.edges))
        scale = cell_count / (self.edges[-1] - self.edges[0]).clamp(min=_EPSILON)
        edge_cells, cells = (
            (points - self.edges[0])
            .mul_(scale)
            .nan_to_num_()
            .clamp_(-1, cell_count + 1)
            .add_(1)
            .int()
            for points in (self.edges, values)
        )
        counts = cells.new_zeros(cell_count + 3).index_add_(
            0, edge_cells, torch.ones_like(edge_cells)
        )
        buckets = counts.cumsum(0).masked_fill_(counts > 0, -1).index_select(0, cells)
        needs_search = buckets < 0
        searched = torch.bucketize(values.where(needs_search, 0), self.edges, right=True)
        return searched.where(needs_search, buckets)

    def _integrate_tails(self, tails: Tensor) -> Tensor:
        """Turn the totals beyond each lower and upper edge, (2C, 2P), into sums (C, P)."""
        beyond_lower, beyond_upper = tails.tensor_split(2, 1)
        weight, moment = (beyond_lower - beyond_upper).chunk(2)
        on_ramp = (moment - weight * (self.scores - self.delta)) / (2 * self.delta or 1)
        return beyond_upper[: len(weight)] + on_ramp
