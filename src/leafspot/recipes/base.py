"""The `Recipe` class, and the types and optimiser that the recipes share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from lightning import Trainer

from leafspot import PhotoDataModule, Report, evaluate, make_trainer

type Directory = str | os.PathLike[str]
type Overrides = Mapping[str, Any] | None

_DURATION_ARGUMENTS = {"max_epochs", "max_steps", "max_time"}


@dataclass
class Recipe:
    """A model, its DataModule and its training schedule, ready to fit.

    Attributes:
        model: The model, with the published hyperparameters.
        data: The DataModule, with the published split and augmentation.
        schedule: Arguments for `make_trainer`.
        first: The recipe of a pipeline stage that `fit` trains before `model`.

    Examples:
        >>> recipe = leafspot.recipes.Recipe(classifier, data.crops(), {"max_epochs": 20})
        >>> recipe.trainer().max_epochs
        20
    """

    model: Any
    data: PhotoDataModule
    schedule: dict[str, Any] = field(default_factory=dict)
    first: Recipe | None = None

    def trainer(self, **trainer_arguments: Any) -> Trainer:
        """Build a Trainer with the published schedule.

        Args:
            **trainer_arguments: For `make_trainer`. Any of `max_epochs`, `max_steps` and
                `max_time` replaces the published duration.

        Returns:
            A new Trainer.
        """
        overridden = _DURATION_ARGUMENTS if _DURATION_ARGUMENTS & trainer_arguments.keys() else ()
        schedule = {name: value for name, value in self.schedule.items() if name not in overridden}
        return make_trainer(**schedule | trainer_arguments)

    def fit(self, **trainer_arguments: Any) -> Self:
        """Train `first`, if there is one, and then `model` on `data`.

        Args:
            **trainer_arguments: For `trainer`, in both runs.

        Returns:
            This recipe.
        """
        if self.first:
            self.first.fit(**trainer_arguments)
        self.trainer(**trainer_arguments).fit(self.model, self.data)
        return self

    def evaluate(self, split: str = "test", **options: Any) -> Report:
        """Evaluate `model` on a split of `data`.

        Args:
            split: `"train"`, `"val"` or `"test"`.
            **options: For `leafspot.evaluate`.

        Returns:
            The report.
        """
        return evaluate(self.model, self.data, split, **options)


def make_sgd_optimizer(model: Any, momentum: float) -> torch.optim.SGD:
    """Return SGD with `model.learning_rate` and `model.weight_decay` for all parameters."""
    return torch.optim.SGD(
        model.parameters(), model.learning_rate, momentum, weight_decay=model.weight_decay
    )
