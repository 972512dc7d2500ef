import numpy as np
import pytest
import torch
from helpers import SHALLOW, make_test_trainer
from lightning.pytorch.callbacks import LambdaCallback

from leafspot import ImprovedFasterRCNN, VOCDataModule
from leafspot.data.datasets.augmentation import DefaultBoxAugmenter
from leafspot.structures import PackedBatch


def test_default_augmentation_moves_boxes_with_their_pixels_in_eight_poses():
    pixels, poses = np.zeros((20, 30, 3), np.uint8), set()
    pixels[3:7, 5:14] = 200
    for seed in range(60):
        image, (box,), _ = DefaultBoxAugmenter().transform_with_boxes(
            pixels, np.array([[5.0, 3, 14, 7]]), np.random.default_rng(seed)
        )
        rows, columns = np.nonzero(image[..., 0] > 100)
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        poses.add(tuple(box))
    assert len(poses) == 8


def fit_with_hook(root, hook):
    torch.manual_seed(0)
    data = VOCDataModule(root, image_size=72, batch_size=3)
    model = ImprovedFasterRCNN(data.class_names[::-1], **SHALLOW, width=16, hidden=16)
    callback = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: hook(batch))
    trainer = make_test_trainer(max_steps=1, limit_val_batches=0, callbacks=[callback])
    trainer.fit(model, data)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def test_a_packed_batch_trains_like_its_lists_and_a_hook_can_edit_them(dataset_root):
    def check_packed(batch):
        assert isinstance(batch, PackedBatch) and batch.images.pixels.dtype == torch.uint8

    def unpack(batch):
        images, targets = batch
        assert [image.shape for image in images] == [(3, 72, 72)] * 3 and images[0].max() <= 1
        assert targets[0].keys() >= {"boxes", "labels", "iscrowd"}

    def remove_boxes(batch):
        batch[1][:] = [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}] * 3

    expected = fit_with_hook(dataset_root, check_packed)
    assert fit_with_hook(dataset_root, unpack) == pytest.approx(expected, rel=1e-3)
    assert fit_with_hook(dataset_root, remove_boxes)["train_proposal_box"] == 0
    assert expected["train_proposal_box"] > 0
