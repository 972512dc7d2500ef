"""Exported files, with the same predictors as the torch models that they were exported from."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError

from leafspot.deploy.onnx import pre_post_processing
from leafspot.errors import CheckpointError, UnitInterval
from leafspot.images.conversion import to_pixels
from leafspot.images.fingerprints import deserialise_fingerprints
from leafspot.images.sources import Source
from leafspot.inference.network_predictors import BoxPredictor, ClassPredictor
from leafspot.inference.predictor import OnError, collect_results
from leafspot.models.checkpoint.migration import migrate_config
from leafspot.nn.nms import NMS
from leafspot.structures import BoxPredictions, Framing, Task


class _OnnxModel:
    """Runs only the file's network, as the predictor resizes, tiles and thresholds."""

    predictor: Any
    device = torch.device("cpu")

    def __init__(self, proto: onnx.ModelProto, output_names: list[str]) -> None:
        self.class_names, config = _read_metadata(proto, "class_names", "leafspot")
        self._fitted_state = migrate_config(config)["fitted_state"]
        self.size_bytes, self.history = proto.ByteSize(), ()
        self.digest = hashlib.sha256(proto.SerializeToString()).hexdigest()
        self.fit_fingerprints = {
            split: deserialise_fingerprints(fingerprints)
            for split, fingerprints in self._fitted_state["fit_fingerprints"].items()
        }
        network = onnx.utils.Extractor(proto).extract_model(
            [pre_post_processing.NETWORK_INPUT], output_names
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Spinning between photos would take the cores from the threads that decode them.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(network.SerializeToString(), options)

    def __repr__(self) -> str:
        """Return all that determines the results, as `compute_digest` hashes this text."""
        excluded = ("session", "fit_fingerprints", "_fitted_state")
        settings = {name: value for name, value in vars(self).items() if name not in excluded}
        return f"{type(self).__name__}({settings})"

    def predict(self, source: Source, *, on_error: OnError = "raise", **options: Any) -> list[Any]:
        """Return one result for each photo, in order.

        Args:
            source: As for a torch model's `predict`.
            on_error: `"raise"` or `"skip"`, as for a torch model's `predict`.
            **options: `score_threshold` for a detector, `flips` for a classifier. `precision` has
                no effect.

        Returns:
            `Detections` or `Diagnosis` objects. A diagnosis has no heat map.

        Raises:
            PredictionError: If a photo is unreadable. Its `results` holds the other results.
        """
        return collect_results(self.stream(source, **options), on_error)

    def stream(self, source: Source, **options: Any) -> Iterator[Any]:
        """Predict lazily, in constant memory.

        Args:
            source: As for `predict`.
            **options: As for `predict`.

        Returns:
            An iterator of each photo's result, or of a `DataError` if the photo is unreadable.
        """
        return self.predictor.stream(source, **options)

    def inference_mode(self, precision: object = None) -> AbstractContextManager[None]:
        return nullcontext()

    def _run_network(self, image: torch.Tensor) -> list[torch.Tensor]:
        outputs = self.session.run(None, {pre_post_processing.NETWORK_INPUT: to_pixels(image)})
        return list(map(torch.from_numpy, outputs))


class OnnxDetector(_OnnxModel):
    """An exported detector or locator, as `load_onnx` returns it.

    Attributes:
        class_names: The names that labels index.
        framing: The scale and tile size of prediction.
        score_threshold: The minimum score of a returned box.
        nms_iou: The IoU threshold of the NMS between tiles. That within a tile is in the file.
    """

    predictor, nms = property(BoxPredictor), NMS()
    nms_iou: Any = UnitInterval()

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto, pre_post_processing.DETECTOR_OUTPUTS)
        framing, self.nms_iou, self.score_threshold, is_locator = _read_metadata(
            proto, "framing", "nms_iou", "score_threshold", "finds_leaves"
        )
        self.framing = Framing(*framing)
        self.whole_leaf_labels = self._fitted_state.get("whole_leaf_labels", [])
        self.task = Task.LEAF_DETECTION if is_locator else Task.LESION_DETECTION

    def detect(self, images: Sequence[torch.Tensor]) -> list[BoxPredictions]:
        return [BoxPredictions(*self._run_network(image)) for image in images]


class OnnxClassifier(_OnnxModel):
    """An exported classifier, as `load_onnx` returns it.

    Attributes:
        class_names: The names of the probabilities.
        image_size: The side length of the network's input.
        unsure_below: The top probability below which a diagnosis is `unsure`.
    """

    task, predictor = Task.CLASSIFICATION, property(ClassPredictor)
    unsure_below: Any = UnitInterval()

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto, pre_post_processing.CLASSIFIER_OUTPUTS)
        self.image_size, self.unsure_below = _read_metadata(proto, "image_size", "unsure_below")

    def classify(self, images: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        probabilities, embeddings = zip(*map(self._run_network, images), strict=True)
        return torch.stack(probabilities), torch.stack(embeddings)


def load_onnx(path: str | os.PathLike[str]) -> OnnxDetector | OnnxClassifier:
    """Load an exported model, for `predict`, for `evaluate`, or as a pipeline's stage.

    Args:
        path: A file from `export_onnx`.

    Returns:
        A model that runs in onnxruntime on the CPU.

    Raises:
        CheckpointError: If the file is corrupt, newer than this version, or not from `export_onnx`.

    Examples:
        >>> model = leafspot.CompactClassifier(["blight", "rust"], widths=(8,))
        >>> path = leafspot.export_onnx(model, "model.onnx")
        >>> list(leafspot.load_onnx(path).predict(photos)[0].probabilities)
        ['blight', 'rust']
    """
    try:
        proto = onnx.load_from_string(Path(path).expanduser().read_bytes())
    except DecodeError as error:
        raise CheckpointError(f"{path}: is not an ONNX file, or is truncated.") from error
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if "leafspot" not in metadata:
        raise CheckpointError(f"{path}: was not written by leafspot's export_onnx.")
    actual = pre_post_processing.compute_checksums(proto.graph)
    expected = json.loads(metadata.get("checksums", "{}"))
    if corrupt := [name for name in actual.keys() & expected if actual[name] != expected[name]]:
        raise CheckpointError(f"{path}: is damaged (checksum mismatch in {min(corrupt)}).")
    return OnnxDetector(proto) if "framing" in metadata else OnnxClassifier(proto)


def _read_metadata(proto: onnx.ModelProto, *keys: str) -> list[Any]:
    """Parse only `keys`: entries that other tools add need not be JSON."""
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return [json.loads(metadata[key]) for key in keys]
