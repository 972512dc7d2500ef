import multiprocessing
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.utils.data import DistributedSampler

from leafspot import MeanAveragePrecision
from leafspot.metrics.agreement import MaskIoU, SeverityAgreement
from leafspot.metrics.classification import ClassificationMetrics


def make_image(image_id, box_count):
    corners, labels = torch.rand(4, 2) * 500, torch.randint(2, (4,))
    boxes = torch.cat([corners, corners + 30], 1)
    prediction = {"boxes": boxes + torch.randn(4, 4) * 3, "scores": torch.rand(4), "labels": labels}
    target = {"boxes": boxes[:box_count], "labels": labels[:box_count]}
    return prediction, target | ({} if image_id is None else {"image_id": torch.tensor(image_id)})


def compute_map(batches, **options):
    metric = MeanAveragePrecision(**options)
    for prediction, target in batches:
        metric.update([prediction], [target])
    return metric.compute(), metric.image_count, metric.box_count


def shard_images(images, rank):
    return [images[index] for index in DistributedSampler(images, 2, rank, shuffle=False)]


def check_map(rank):
    images = [make_image(None, 3) for _ in range(5)]
    expected = compute_map(images, sync_on_compute=False)
    for boundary in (0, 1, 5):
        assert compute_map(images[boundary:] if rank else images[:boundary]) == expected
    assert compute_map(shard_images(images, rank))[1] == 6  # no image_id

    datasets = [
        [make_image(index, 3) for index in range(5)],
        [make_image(index, 3 * (index > 0)) for index in range(5)],  # the repeat has no boxes
        [make_image(0, 3)],
        [make_image(index % 3, 3) for index in range(7)],  # joined datasets
        [make_image(index % 3, 3 * (index == 1)) for index in range(6)],
    ]
    for images in datasets:
        actual = compute_map(shard_images(images, rank))
        assert actual == compute_map(images, sync_on_compute=False)
        assert actual[1] == len(images)
    two_loaders = shard_images(datasets[0], rank) + shard_images(datasets[3], rank)
    assert compute_map(two_loaders)[1] == 12


def check_other_metrics(rank):
    logits, masks = torch.randn(6, 3), torch.rand(2, 6, 4, 4) > 0.5
    cases = [
        (ClassificationMetrics(3), (logits, logits.argmax(1), torch.randint(3, (6,)))),
        (MaskIoU(), masks),
        (SeverityAgreement(), torch.rand(2, 6)),
    ]
    for metric, arguments in cases:
        expected = metric.clone()(*arguments)  # `forward` does not synchronise
        for boundary in (0, 2):
            metric.reset()
            rows = slice(boundary, None) if rank else slice(boundary)
            if rank or boundary:
                metric.update(*(argument[rows] for argument in arguments))
            assert metric.compute() == expected


def run_rank(rank, store_path):
    torch.set_num_threads(1)  # a forked process must not use its parent's thread pool
    torch.manual_seed(0)
    store = distributed.FileStore(str(store_path), 2)
    timeout = timedelta(seconds=60)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    check_map(rank)
    check_other_metrics(rank)
    distributed.destroy_process_group()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*before the ``update``", "ignore:.*multi-threaded")
def test_two_ranks_count_each_image_once(tmp_path):
    torch.multiprocessing.start_processes(run_rank, (tmp_path / "store",), 2, start_method="fork")
