"""Grouped k-fold cross-validation."""

import copy
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from leafspot._utils.display import Displayable, Table
from leafspot.data.modules.base import PhotoDataModule
from leafspot.errors import LeafspotError, check_type
from leafspot.evaluation import saving
from leafspot.evaluation.report import Report
from leafspot.evaluation.scoring import check_data_module, evaluate
from leafspot.training.trainer import make_trainer


@dataclass(frozen=True, repr=False)
class CrossValidation(Displayable):
    """The result of `cross_validate`. Print it, display it in a notebook, or `save` it.

    Attributes:
        folds: The report of each fold.

    Examples:
        >>> splits = data.photo_labels().folds(2)
        >>> reports = [leafspot.evaluate(lambda path: "rust", split) for split in splits]
        >>> result = leafspot.CrossValidation(reports)
        >>> result.pooled.metrics["samples"] == 2 * result.metrics["samples"]
        True
    """

    folds: list[Report]

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric over the folds."""
        return {str(name): float(mean) for name, mean in self._fold_metrics.mean().items()}

    @cached_property
    def pooled(self) -> Report:
        """One report on the held-out predictions of all folds, with its intervals."""
        report = self.folds[0].of([s for fold in self.folds for s in fold.scores.samples])
        report.title = f"{self.folds[0].title}s of {len(self.folds)} folds"
        report.excluded_count = sum(fold.excluded_count or 0 for fold in self.folds)
        return report

    def iter_tables(self) -> Iterator[Table]:
        return chain([self._make_folds_table()], self.pooled.iter_tables())

    def _make_folds_table(self) -> Table:
        fold_names = [f"fold {index + 1}" for index in range(len(self.folds))]
        rows = [[name, v.mean(), v.std(), *v] for name, v in self._fold_metrics.items()]
        return Table("Folds", ["figure", "mean", "SD", *fold_names], rows)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files of `pooled`, and `folds.csv`.

        Args:
            folder: The output directory, which is created. An earlier report in it is replaced.

        Raises:
            LeafspotError: If that would overwrite a file that no report wrote.
        """
        with saving.replace_saved_files(folder, "report") as directory:
            self.pooled.write(directory)
            saving.write_tables([self._make_folds_table()], directory)

    @property
    def _fold_metrics(self) -> pd.DataFrame:
        """A row for each fold. The minimum group count applies to all folds together."""
        withheld = {name: value for name, value in self.pooled.metrics.items() if math.isnan(value)}
        return pd.DataFrame([fold.raw_metrics | withheld for fold in self.folds])


def cross_validate(
    build_model: Callable[[], Any],
    data: PhotoDataModule,
    folds: int = 5,
    *,
    seed: int | None = None,
    **trainer_arguments: Any,
) -> CrossValidation:
    """Train a new model on each fold, and evaluate it on the photos that the fold holds out.

    Args:
        build_model: Called without arguments for each fold.
        data: The samples of all its splits are pooled. Duplicates and groups stay in one fold.
        folds: The number of folds.
        seed: Selects the folds; by default the DataModule's seed.
        **trainer_arguments: For `make_trainer`. Each fold gets a copy of them, and a subdirectory
            of their output directories.

    Returns:
        The report of each fold. The models are not kept.

    Raises:
        LeafspotError: If `data` has too few groups for `folds`, or a Trainer argument cannot be
            reset for each fold.

    Examples:
        >>> crops = data.crops()
        >>> result = leafspot.cross_validate(
        ...     lambda: leafspot.CompactClassifier(crops.class_names),
        ...     crops, folds=2, max_steps=1, enable_progress_bar=False,
        ... )
        >>> len(result.folds), result.pooled.metrics["samples"] == len(crops.samples())
        (2, True)
    """
    check_type(
        callable(build_model) and not isinstance(build_model, nn.Module),
        build_model,
        "build_model as a function, such as lambda: TransferClassifier(data.class_names)",
    )
    check_data_module(data)
    check_type(isinstance(folds, Integral), folds, "an integer for folds")
    reports = []
    jobs = zip(data.folds(folds, seed), _build_independent_models(build_model, folds), strict=True)
    for number, (fold_data, model) in enumerate(jobs, 1):
        rank_zero_info(f"Fold {number} of {folds}")
        arguments = _copy_trainer_arguments(trainer_arguments, f"fold_{number}")
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = arguments.pop("default_root_dir", None) or temporary_directory
            make_trainer(default_root_dir=f"{root}/fold_{number}", **arguments).fit(
                model, fold_data
            )
        reports.append(evaluate(model, fold_data))
    return CrossValidation(reports)


def _build_independent_models(build_model: Callable[[], Any], count: int) -> Iterator[Any]:
    """Copy each model if `build_model` reuses a module, which would carry training over."""
    first, second = build_model(), build_model()
    check_type(isinstance(first, nn.Module), first, "build_model to return a model")
    has_shared_parameters = not set(first.parameters()).isdisjoint(second.parameters())
    for model in chain([first, second], (build_model() for _ in range(count - 2))):
        yield copy.deepcopy(model) if has_shared_parameters else model


def _copy_trainer_arguments(arguments: dict[str, Any], subdirectory: str) -> dict[str, Any]:
    """Return a deep copy of `arguments` whose loggers and callbacks write to `subdirectory`."""
    try:
        copied = copy.deepcopy(arguments)
    except (TypeError, RuntimeError) as error:
        raise LeafspotError(
            f"The Trainer arguments {list(arguments)} cannot be copied for each fold: {error}"
        ) from error
    for value in copied.values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, EarlyStopping) and item.best_score.isfinite():
                raise LeafspotError(
                    "callbacks= has an EarlyStopping with the best score of an earlier fit, which "
                    "would stop every fold early. Pass a new one."
                )
            if isinstance(item, CSVLogger | TensorBoardLogger):  # they have no public setter
                item._version, item._experiment = f"{Path(item.log_dir).name}/{subdirectory}", None
            elif getattr(item, "dirpath", None):  # a ModelCheckpoint or a profiler
                item.dirpath = f"{item.dirpath}/{subdirectory}"
    return copied
