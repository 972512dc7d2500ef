"""DETR, fine-tuned from COCO. It needs `pip install transformers`, no dependency of leafspot.

It trains on leafspot's crops and predicts on tiles of the same size. Whole photos would allow
several times fewer steps, and a crowded one has as many lesions as DETR has queries. DETR
regresses boxes as fractions of its input, so it cannot predict at a size that it did not train at.
"""

import copy
from itertools import product

import lightning
import torch
from measurement import DEVICE
from torch import nn
from torchvision.ops import batched_nms, box_convert
from torchvision.transforms.functional import normalize
from torchvision_baselines import (
    BASELINE_TRAINER_ARGUMENTS,
    cast_outputs,
    load_image,
    make_schedule,
)

import leafspot
from leafspot._utils.precision import make_autocast
from leafspot.images.conversion import get_image_size
from leafspot.models.optimisation import clip_gradients
from leafspot.ops.boxes import compute_box_centres, rescale_boxes
from leafspot.ops.tiling import compute_tile_spans

CHECKPOINT = "facebook/detr-resnet-50"
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# The paper's rates and clipping, with a higher rate for the only untrained layer.
LEARNING_RATES = {"model.backbone.": 1e-5, "class_labels_classifier.": 1e-3, "": 1e-4}
MAX_GRADIENT_NORM = 0.1
CORE_TOLERANCE = 4  # pixels; neighbouring tiles disagree on a lesion's centre
TILE_BATCH_SIZE = 16


def make_network(class_names: list[str]) -> nn.Module:
    """Keep the 100 pretrained queries, and freeze the backbone down to stride 4."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForObjectDetection.from_pretrained(
        CHECKPOINT,
        id2label=dict(enumerate(class_names)),
        ignore_mismatched_sizes=True,
        auxiliary_loss=True,  # as in pretraining
        dropout=0.0,  # it slows convergence, and these runs are too short to overfit
        use_kernels=False,  # they need a further package
    )
    for name in ("conv1", "layer1"):  # transformers freezes them, but loading weights undoes that
        network.model.backbone.model[name].requires_grad_(False)
    network.bbox_predictor.register_forward_hook(cast_outputs)
    return network.to(memory_format=torch.channels_last).train()


def make_inputs(images: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Normalise and pad (3, H, W) images in [0, 1]."""
    width, height = map(max, zip(*map(get_image_size, images), strict=True))
    pixels = images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
    mask = images[0].new_zeros(len(images), height, width, dtype=torch.long)
    for index, image in enumerate(images):
        rows, columns = map(slice, image.shape[1:])
        pixels[index, :, rows, columns] = normalize(image, IMAGENET_MEAN, IMAGENET_STD)
        mask[index, rows, columns] = 1
    return {"pixel_values": pixels, "pixel_mask": mask}


class DetrModule(lightning.LightningModule):
    """Train DETR on leafspot's batches, with leafspot's schedule."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch, _):
        images, labels = batch[0], []
        for image, target in zip(*batch, strict=True):
            is_counted = ~target["iscrowd"]
            boxes = rescale_boxes(target["boxes"][is_counted], get_image_size(image), (1, 1))
            boxes = box_convert(boxes, "xyxy", "cxcywh")
            labels.append({"boxes": boxes, "class_labels": target["labels"][is_counted]})
        return self.network(**make_inputs(images), labels=labels).loss

    def configure_gradient_clipping(self, optimizer, *_, **__) -> None:
        clip_gradients(optimizer, MAX_GRADIENT_NORM, "norm")

    def configure_optimizers(self):
        groups = {prefix: {"params": [], "lr": rate} for prefix, rate in LEARNING_RATES.items()}
        for name, parameter in self.network.named_parameters():
            groups[next(filter(name.startswith, groups))]["params"].append(parameter)
        optimizer = torch.optim.AdamW(list(groups.values()), weight_decay=1e-4, fused=True)
        return make_schedule(optimizer, self.trainer)


def make_predictor(network: nn.Module, image_size: int, tile_size: int, precision: str):
    """Return a function from a photo's path to its boxes, for `leafspot.evaluate`."""
    network.to(DEVICE).eval()

    @torch.inference_mode()
    def predict(path) -> dict:
        image, photo_size = load_image(path, image_size)
        size = get_image_size(image)
        tiles = list(product(*(compute_tile_spans(length, tile_size) for length in size)))
        crops = [image[:, y.start : y.end, x.start : x.end] for x, y in tiles]
        with make_autocast(DEVICE, precision):
            outputs = [
                network(**make_inputs(crops[start : start + TILE_BATCH_SIZE]))
                for start in range(0, len(crops), TILE_BATCH_SIZE)
            ]
        probabilities = torch.cat([output.logits for output in outputs]).float().softmax(2)
        boxes = box_convert(torch.cat([output.pred_boxes for output in outputs]), "cxcywh", "xyxy")
        starts, ends, core_starts, core_ends = boxes.new_tensor(tiles)[:, None].unbind(3)
        boxes = boxes.clamp(0, 1) * (ends - starts).tile(2) + starts.tile(2)
        centres = compute_box_centres(boxes)
        is_in_core = (centres > core_starts - CORE_TOLERANCE) & (
            centres < core_ends + CORE_TOLERANCE
        )
        # A query reports every probable class. The last column is "no object".
        is_kept = is_in_core.all(2, keepdim=True) & (probabilities[..., :-1] > 0.01)
        tile_indices, query_indices, labels = indices = is_kept.nonzero(as_tuple=True)
        boxes, scores = boxes[tile_indices, query_indices], probabilities[indices]
        kept = batched_nms(boxes, scores, labels, 0.4)[:300]
        boxes = rescale_boxes(boxes[kept], size, photo_size)
        return {"boxes": boxes, "scores": scores[kept], "labels": labels[kept]}

    return predict


def train_detector(data: leafspot.VOCDataModule, run) -> object:
    network = make_network(data.class_names)
    settings = (data.framing.image_size, data.crop, run.precision)
    trainer = run.make_trainer(
        lambda: make_predictor(copy.deepcopy(network), *settings), **BASELINE_TRAINER_ARGUMENTS
    )
    trainer.fit(DetrModule(network), data.train_dataloader())
    assert all(weights.isfinite().all() for weights in network.parameters()), "DETR diverged"
    return make_predictor(network, *settings)
