"""Static int8 quantisation of a traced detector's backbone and neck."""

import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from torchvision.transforms.functional import center_crop

from leafspot._utils.parallel import read_all
from leafspot.deploy.onnx.pre_post_processing import NETWORK_INPUT
from leafspot.errors import DataError, LeafspotError
from leafspot.images.conversion import Pixels, to_pixels
from leafspot.images.sources import Source, list_photos

_MAX_CALIBRATION_IMAGES = 32
_FLOAT_CONVOLUTION_COUNT = 2  # at the input, where int8 is too coarse for colours
_QUANTISED_OPERATORS = ["Conv", "Relu", "Add"]
_SMOOTH_ACTIVATIONS = {"HardSwish", "HardSigmoid", "Sigmoid", "Erf"}


def load_calibration_images(model: Any, source: Source) -> list[Pixels]:
    """Return the central tile of evenly spaced photos of `source`, at the model's scale."""
    photos, tile_size = list_photos(source), model.predictor.framing.window
    if not photos:
        raise DataError(f"int8_photos={source!r} holds no photo.")
    step = math.ceil(len(photos) / _MAX_CALIBRATION_IMAGES)
    return [
        to_pixels(center_crop(image, [min(length, tile_size) for length in image.shape[1:]]))
        for image, _ in read_all(model.predictor.load_image, photos[::step])
    ]


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: list[Pixels]) -> None:
        self.inputs: Iterator[dict[str, Pixels]] = ({NETWORK_INPUT: image} for image in images)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self.inputs, None)


def quantise_detector(network: onnx.ModelProto, images: list[Pixels]) -> onnx.ModelProto:
    """Quantise the layers before the RPN. Scores and boxes need more precision than int8 has."""
    nodes = list(network.graph.node)
    convolution_indices = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    rpn_index = next(index for index in convolution_indices if ".rpn." in nodes[index].input[1])
    nodes = nodes[convolution_indices[_FLOAT_CONVOLUTION_COUNT] : rpn_index]
    if activations := _SMOOTH_ACTIVATIONS & {node.op_type for node in nodes}:
        raise LeafspotError(
            f"This backbone has {min(activations)} activations, so int8 would lose accuracy and "
            'gain little speed. Omit int8_photos, or train size="fast", which has only ReLU.'
        )
    # onnxruntime calls logging.warning, which installs a permanent handler if the root has none.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            onnx.save(network, path := Path(temporary_directory, "model.onnx"))
            quantization.quantize_static(
                path,
                path,
                _CalibrationReader(images),
                op_types_to_quantize=_QUANTISED_OPERATORS,
                nodes_to_quantize=[n.name for n in nodes if n.op_type in _QUANTISED_OPERATORS],
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # or sums would overflow on processors without VNNI
            )
            return onnx.load(path)
    finally:
        logging.root.removeHandler(handler)
