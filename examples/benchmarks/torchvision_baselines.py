"""torchvision's detectors, set up for lesions and for a CPU.

Its checkpoints are on COCO or VOC, at sizes that two cores cannot train. Each detector gets the
ImageNet MobileNetV3 that leafspot starts from, with the same layers frozen, and narrow heads.
"""

import copy
from pathlib import Path

import lightning
import torch
from lightning_utilities import apply_to_collection
from measurement import DEVICE
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.ssdlite import SSDLiteHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

import leafspot
from leafspot._utils.precision import make_autocast
from leafspot.images.conversion import get_image_size, to_float, to_tensor
from leafspot.images.decoding import load_pixels
from leafspot.models.optimisation import compute_lr_multiplier, get_progress
from leafspot.nn.backbones import FeatureBackbone
from leafspot.ops.boxes import rescale_boxes

WIDTH, STRIDES = 64, (8, 16, 32)
NO_NORMALISATION = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}  # the backbone normalises
BASELINE_TRAINER_ARGUMENTS = {
    "logger": False,
    "enable_checkpointing": False,
    "limit_val_batches": 0,
}


def cast_outputs(_module, _inputs, outputs):
    """A forward hook that returns float32, as bfloat16 would round boxes by several pixels."""
    return apply_to_collection(outputs, torch.Tensor, torch.Tensor.float)


class Backbone(nn.Module):
    def __init__(self, use_fpn: bool) -> None:
        super().__init__()
        self.body = FeatureBackbone("mobilenetv3_large_100.ra_in1k", True, STRIDES)
        self.body.freeze_stem()
        self.neck = FeaturePyramidNetwork(self.body.channels, WIDTH) if use_fpn else nn.Identity()
        self.out_channels = WIDTH if use_fpn else self.body.channels
        self.register_forward_hook(cast_outputs)  # anchors take the dtype of the feature maps

    def forward(self, images):
        return self.neck({str(i): features for i, features in enumerate(self.body(images))})


def make_anchor_generator() -> AnchorGenerator:
    return AnchorGenerator([(12, 20), (34, 56), (96, 160)], [(0.5, 1, 2)] * 3)


def make_faster_rcnn(class_count: int) -> nn.Module:
    network = detection.FasterRCNN(
        Backbone(use_fpn=True),
        rpn_anchor_generator=make_anchor_generator(),
        rpn_pre_nms_top_n_train=600,
        rpn_post_nms_top_n_train=400,
        rpn_pre_nms_top_n_test=600,
        rpn_post_nms_top_n_test=300,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 1, canonical_scale=112),
        box_head=TwoMLPHead(WIDTH * 49, 256),
        box_predictor=FastRCNNPredictor(256, class_count + 1),
        box_batch_size_per_image=128,
        box_detections_per_img=300,
        box_score_thresh=0.01,
        box_nms_thresh=0.4,
        **NO_NORMALISATION,
    )
    # Boxes take the dtype of these outputs, and a box of zero width makes the loss NaN.
    network.rpn.head.register_forward_hook(cast_outputs)
    network.roi_heads.box_predictor.register_forward_hook(cast_outputs)
    return network


def make_retinanet(class_count: int) -> nn.Module:
    settings = {
        "score_thresh": 0.01,
        "nms_thresh": 0.4,
        "detections_per_img": 300,
    } | NO_NORMALISATION
    network = detection.RetinaNet(
        Backbone(use_fpn=True),
        class_count + 1,
        anchor_generator=make_anchor_generator(),
        **settings,
    )
    network.head.register_forward_hook(cast_outputs)
    return network


class PixelAnchorSSD(detection.ssd.SSD):
    """SSDlite's head. Its anchors are in pixels, so that it can train on crops like the others."""

    def __init__(self, class_count: int) -> None:
        backbone, settings = Backbone(use_fpn=False), {"nms_thresh": 0.4, "detections_per_img": 300}
        head = SSDLiteHead(backbone.out_channels, [6] * 3, class_count + 1, nn.BatchNorm2d)
        unused_anchor_generator = DefaultBoxGenerator([[2]] * 3)
        super().__init__(
            backbone,
            unused_anchor_generator,
            (320, 320),
            class_count + 1,
            head=head,
            **settings,
            **NO_NORMALISATION,
        )
        self.anchor_generator = make_anchor_generator()
        self.head.register_forward_hook(cast_outputs)
        self.transform.fixed_size, self.transform.size_divisible = None, 32


NETWORKS = {"Faster R-CNN": make_faster_rcnn, "RetinaNet": make_retinanet, "SSD": PixelAnchorSSD}


def set_input_size(network: nn.Module, long_side: int) -> None:
    network.transform.min_size, network.transform.max_size = (long_side,), long_side


def make_schedule(optimizer: torch.optim.Optimizer, trainer: lightning.Trainer):
    """Return `optimizer` with leafspot's schedule, as `configure_optimizers` does."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: compute_lr_multiplier(step, get_progress(trainer, step))
    )
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class DetectorModule(lightning.LightningModule):
    """Train a torchvision detector on leafspot's batches, with leafspot's schedule."""

    def __init__(self, network: nn.Module, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.learning_rate = learning_rate

    def training_step(self, batch, _):
        images, targets = batch
        set_input_size(self.network, max(max(image.shape[1:]) for image in images))
        targets = [
            {"boxes": t["boxes"][~t["iscrowd"]], "labels": t["labels"][~t["iscrowd"]] + 1}
            for t in targets
        ]
        return sum(self.network(images, targets).values())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=0.05, fused=True
        )
        return make_schedule(optimizer, self.trainer)


def load_image(path, long_side: int) -> tuple[torch.Tensor, tuple[int, int]]:
    """Return a (3, H, W) image in [0, 1], and the photo's size.

    It is resized as the training images are. torchvision's own resizing has no antialiasing.
    """
    pixels, photo_size = load_pixels(Path(path), long_side)
    return to_float(to_tensor(pixels).to(DEVICE)), photo_size


def make_predictor(network: nn.Module, image_size: int, precision: str = "32-true"):
    """Return a function from a photo's path to its boxes, for `leafspot.evaluate`."""
    network.to(DEVICE).eval()

    @torch.inference_mode()
    def predict(path) -> dict:
        image, photo_size = load_image(path, image_size)
        set_input_size(network, image_size)
        with make_autocast(DEVICE, precision):
            (predictions,) = network([image])
        boxes = rescale_boxes(predictions["boxes"], get_image_size(image), photo_size)
        predictions |= {"boxes": boxes, "labels": predictions["labels"] - 1}
        is_foreground = predictions["labels"] >= 0
        return {name: values[is_foreground] for name, values in predictions.items()}

    return predict


def train_detector(name: str, data: leafspot.VOCDataModule, run) -> object:
    network = NETWORKS[name](len(data.class_names))
    settings = (data.framing.image_size, run.precision)
    trainer = run.make_trainer(
        lambda: make_predictor(copy.deepcopy(network), *settings), **BASELINE_TRAINER_ARGUMENTS
    )
    trainer.fit(DetectorModule(network), data.train_dataloader())
    assert all(weights.isfinite().all() for weights in network.parameters()), f"{name} diverged"
    return make_predictor(network, *settings)
