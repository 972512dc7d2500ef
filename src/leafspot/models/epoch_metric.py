"""A metric over one validation or test epoch, with each sample counted once under DDP."""

import math
import operator
from functools import partial
from typing import Any

from lightning import Trainer
from torch.utils.data import DistributedSampler
from torchmetrics import Metric


class EpochMetric:
    """Feeds `metric` for one epoch, without the samples that `DistributedSampler` repeats."""

    def __init__(self, metric: Metric, trainer: Trainer) -> None:
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        self.metric, self.remaining_count = configure_metric_sync(metric, trainer), math.inf
        if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
            dataset_size = len(sampler.dataset)  # type: ignore[arg-type]
            self.remaining_count = len(range(sampler.rank, dataset_size, sampler.num_replicas))

    def update(self, *columns: Any) -> None:
        if count := int(min(len(columns[0]), self.remaining_count)):
            self.metric.update(*(column[:count] for column in columns))
            self.remaining_count -= count


def configure_metric_sync[M: Metric](metric: M, trainer: Trainer) -> M:
    """Return `metric`, set to gather its state only if `trainer` is distributed.

    A process group outlives a DDP run, and a single-device Trainer must not wait for its ranks.
    """
    metric.distributed_available_fn = partial(operator.gt, trainer.world_size, 1)
    return metric
