"""Heads: from a feature vector to one logit a class, for classifiers and detectors alike.

Shapes: `features` (N, in_features), `labels` (N,), logits (N, num_classes).
"""

from collections.abc import Callable
from inspect import signature

import torch
from torch import Tensor, distributed, nn

from leafspot._utils.arguments import InitArgumentsMixin


class ClassHead(InitArgumentsMixin):
    """A linear layer, and the base class for a custom head.

    Extra constructor arguments are saved with the model if they are JSON values or tensors.

    A subclass's `penalty` and `update` need only take `features` and `labels`: they then receive
    the foreground rows. If both also take `is_foreground`, a detector passes every row with that
    mask, and does not wait for the GPU to count them.

    Args:
        in_features: The length of a feature vector.
        num_classes: The number of logits.

    Examples:
        >>> ClassHead(8, 3)(torch.rand(5, 8)).shape
        torch.Size([5, 3])
    """

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.in_features, self.num_classes = in_features, num_classes
        self.linear = nn.Linear(in_features, num_classes)

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` (N, in_features) to logits (N, num_classes)."""
        return self.linear(features)

    def penalty(
        self, features: Tensor, labels: Tensor, is_foreground: Tensor | None = None
    ) -> Tensor:
        """Return an extra scalar loss: a mean over the foreground rows, of which there may be none.

        Args:
            features: (N, in_features).
            labels: (N,), indices into the classes.
            is_foreground: (N,), the rows that count. By default all do.
        """
        return features.new_zeros(())

    def update(self, features: Tensor, labels: Tensor, is_foreground: Tensor | None = None) -> None:
        """Update buffers, from the arguments of `penalty`. Every process calls it once a batch.

        Args:
            features: (N, in_features), detached.
            labels: (N,), indices into the classes.
            is_foreground: (N,), the rows that count. By default all do.
        """


class CenterLossHead(ClassHead):
    """Pulls each feature vector towards the centre of its class (Wen et al., ECCV 2016).

    Args:
        in_features: The length of a feature vector.
        num_classes: The number of logits.
        weight: The penalty's weight beside the classification loss.
        alpha: The learning rate of the centres, in (0, 1].

    Raises:
        ValueError: If `alpha` is out of range, or `penalty` receives a negative label.

    Examples:
        >>> CenterLossHead(2, 3, weight=1).penalty(torch.tensor([[3.0, 4.0]]), torch.tensor([0]))
        tensor(12.5000)
    """

    centers: Tensor

    def __init__(
        self, in_features: int, num_classes: int, weight: float = 0.02, alpha: float = 0.5
    ) -> None:
        super().__init__(in_features, num_classes)
        if not 0 < alpha <= 1:
            raise ValueError(f"alpha must be in (0, 1], not {alpha}.")
        self.weight, self.alpha = weight, alpha
        self.register_buffer("centers", torch.zeros(num_classes, in_features))

    def penalty(
        self, features: Tensor, labels: Tensor, is_foreground: Tensor | None = None
    ) -> Tensor:
        """Return `weight` times half the mean squared distance of the features to their centres."""
        if is_foreground is None and (labels < 0).any():  # indexing would take the last class
            raise ValueError(f"labels must index the classes from 0, not {int(labels.min())}.")
        offsets, counts = self._compute_offsets(features, labels, is_foreground)
        return self.weight * offsets.square().sum() / (2 * counts.sum().clamp(min=1))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor, is_foreground: Tensor | None = None) -> None:
        """Move each centre towards its class's features in all processes, in training mode only."""
        if not self.training:
            return
        self.centers = self.centers.float()  # `half()` casts buffers too
        rows = torch.cat(self._compute_offsets(features, labels, is_foreground), 1)
        totals = rows.new_zeros(self.num_classes, self.in_features + 1).index_add_(0, labels, rows)
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(totals)
        self.centers -= self.alpha * totals[:, :-1] / (1 + totals[:, -1:])

    def _compute_offsets(
        self, features: Tensor, labels: Tensor, is_foreground: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return centre minus feature (N, in_features), and ones (N, 1); both 0 for background."""
        counts = (torch.ones_like(labels) if is_foreground is None else is_foreground)[
            :, None
        ].float()
        return (self.centers[labels] - features.float()) * counts, counts


type HeadFactory = Callable[[int, int], ClassHead]


def build_head(factory: HeadFactory, in_features: int, num_classes: int) -> ClassHead:
    """Call `factory`, the value of a model's `head=` argument."""
    head = None if isinstance(factory, nn.Module) else factory(in_features, num_classes)
    if not isinstance(head, ClassHead):
        raise TypeError(
            "head must be a ClassHead subclass, not an instance: the model chooses its size. "
            "Pass head=MyHead, or head=functools.partial(MyHead, option=...)."
        )
    return head


def run_head_hooks(
    head: ClassHead, features: Tensor, labels: Tensor, is_foreground: Tensor, training: bool
) -> Tensor:
    """Return `head.penalty` of the foreground rows, and pass them to `update` if `training`."""
    keywords = {"is_foreground": is_foreground}
    if not all(
        "is_foreground" in signature(hook).parameters for hook in (head.penalty, head.update)
    ):
        rows = is_foreground.nonzero()[:, 0]
        features, labels, keywords = features[rows], labels[rows], {}
    penalty = head.penalty(features, labels, **keywords)
    if training:
        head.update(features.detach(), labels, **keywords)
    return penalty
