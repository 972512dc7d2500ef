"""Export of a detector, locator or classifier to one ONNX file."""

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import opset18
from torch import Tensor, nn

from leafspot._utils.files import write_atomically
from leafspot.deploy.onnx import pre_post_processing, quantisation
from leafspot.errors import LeafspotError
from leafspot.images.sources import Source
from leafspot.ops.checks import check_finite
from leafspot.structures import Task


class _ExportWrapper(nn.Module):
    """Adapts a float32 CPU copy of a model to a `forward` of one uint8 (H, W, 3) image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float().to(memory_format=torch.contiguous_format)


class _DetectorExportWrapper(_ExportWrapper):
    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.detect([pixels.permute(2, 0, 1)])[0])

    def export(self, int8_photos: Source | None) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """Return the ONNX model, and the metadata that `OnnxDetector` reads."""
        model, framing = self.model, self.model.predictor.framing
        # Before tracing, which is slow, so that an unreadable photo fails early.
        images = (
            [] if int8_photos is None else quantisation.load_calibration_images(model, int8_photos)
        )
        dynamic_axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        proto = _trace_network(self, (200, 264), pre_post_processing.DETECTOR_OUTPUTS, dynamic_axes)
        if images:
            proto = quantisation.quantise_detector(proto, images)
        graph = pre_post_processing.compose_detector(
            proto.graph, framing, model.score_threshold, model.nms_iou
        )
        proto.graph.CopyFrom(graph)
        return proto, {
            "framing": list(framing),
            "nms_iou": model.nms_iou,
            "score_threshold": model.score_threshold,
            "finds_leaves": model.task == Task.LEAF_DETECTION,
        }


class _ClassifierExportWrapper(_ExportWrapper):
    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, embeddings = self.model.classify([pixels.permute(2, 0, 1)])
        return probabilities[0], embeddings[0]

    def export(self, int8_photos: Source | None) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """Return the ONNX model, and the metadata that `OnnxClassifier` reads."""
        if int8_photos is not None:
            raise LeafspotError("int8_photos is for detectors and locators, not for classifiers.")
        size = self.model.image_size
        proto = _trace_network(self, (size, size), pre_post_processing.CLASSIFIER_OUTPUTS)
        proto.graph.CopyFrom(pre_post_processing.compose_classifier(proto.graph, size))
        return proto, {"image_size": size, "unsure_below": self.model.unsure_below}


_EXPORT_WRAPPERS: dict[Task, type[_DetectorExportWrapper | _ClassifierExportWrapper]] = {
    Task.LESION_DETECTION: _DetectorExportWrapper,
    Task.LEAF_DETECTION: _DetectorExportWrapper,
    Task.CLASSIFICATION: _ClassifierExportWrapper,
}


def export_onnx(
    model: Any, path: str | os.PathLike[str], *, int8_photos: Source | None = None
) -> Path:
    """Write one ONNX file that takes an RGB image of any size, and needs only onnxruntime.

    The file holds resizing, normalisation, NMS, the score threshold or calibration, and the class
    names. Its input `image` is uint8 (H, W, 3). A detector's outputs are `boxes` (N, 4), `scores`
    (N,) and `labels` (N,); a classifier's are `probabilities` (K,) and `embedding` (E,).

    Args:
        model: A detector, locator or classifier. It is not modified.
        path: The file to write.
        int8_photos: Calibration photos. With them, a detector's convolutions are quantised to
            int8, which is faster and slightly less accurate.

    Returns:
        The path of the file, for `load_onnx`.

    Raises:
        LeafspotError: If `model` is of another kind or has non-finite weights, or if `int8_photos`
            is passed with a classifier or a backbone that has smooth activations.

    Examples:
        >>> model = leafspot.CompactClassifier(["blight", "rust"], widths=(8,))
        >>> leafspot.export_onnx(model, "model.onnx").name
        'model.onnx'
    """
    if getattr(model, "task", None) not in _EXPORT_WRAPPERS or not hasattr(model, "parameters"):
        raise LeafspotError(
            f"model is a {type(model).__name__}, which cannot be exported. Export a torch "
            "detector, locator or classifier. A pipeline takes load_onnx's result as a stage."
        )
    for name, weight in model.named_parameters():
        check_finite(weight, name)
    proto, metadata = _EXPORT_WRAPPERS[model.task](model).export(int8_photos)
    metadata |= {
        "class_names": model.class_names,
        "leafspot": model.get_config(),
        "checksums": pre_post_processing.compute_checksums(proto.graph),
    }
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(proto.SerializeToString())
    return Path(path).expanduser()


def _trace_network(
    network: nn.Module, shape: tuple[int, int], output_names: list[str], dynamic_axes: Any = None
) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"):  # the tracer warns of torch's internals
        program: Any = torch.onnx.export(
            network.eval().requires_grad_(False),
            (torch.zeros(*shape, 3, dtype=torch.uint8),),
            input_names=[pre_post_processing.NETWORK_INPUT],
            output_names=output_names,
            dynamic_shapes=[dynamic_axes],
            opset_version=opset18.version,
            custom_translation_table={torch.ops.torchvision.roi_pool.default: _translate_roi_pool},
            verbose=False,
        )
    graph = (proto := program.model_proto).graph
    # The tracer records the paths of source files, which are private to the exporting machine.
    for field in (
        [graph],
        graph.node,
        graph.input,
        graph.output,
        graph.value_info,
        graph.initializer,
    ):
        for message in field:
            message.ClearField("metadata_props")
    return proto


def _translate_roi_pool(features: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    """Replace torch's translation, whose signature lacks an argument. Nothing reads the argmax."""
    pooled = opset18.MaxRoiPool(features, rois, pooled_shape=(height, width), spatial_scale=scale)
    return pooled, opset18.Identity(pooled)
