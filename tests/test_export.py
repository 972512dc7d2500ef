import copy
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import SEED, TINY, make_test_trainer, write_file
from PIL import Image
from torchvision.ops import box_iou, roi_pool

from leafspot import (
    CenterLossHead,
    ChanVeseSegmenter,
    CheckpointError,
    CompactClassifier,
    DataWarning,
    FieldDiagnoser,
    Framing,
    ImprovedFasterRCNN,
    LeafspotError,
    SeverityEstimator,
    TransferClassifier,
    VOCDataModule,
    evaluate,
    export_onnx,
    load_model,
    load_onnx,
    to_table,
)
from leafspot.deploy.onnx import export, quantisation

SHALLOW_NETWORK = {"backbone": "test_resnet", "pretrained": False, "strides": (8, 16), "width": 32}
ONNXRUNTIME_SCRIPT = """
import json, sys
sys.modules["torch"] = sys.modules["leafspot"] = None
import numpy as np, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[1])
names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
photos = [np.asarray(Image.open(path)) for path in sys.argv[2:]]
print(json.dumps([names, [[o.tolist() for o in session.run(None, {"image": p})] for p in photos]]))
"""


def run_without_torch(file, *photos):
    process = subprocess.run(
        [sys.executable, "-c", ONNXRUNTIME_SCRIPT, file, *photos], capture_output=True
    )
    assert process.stderr == b""
    return json.loads(process.stdout)


def assert_detections_close(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert len(actual) == len(expected)
        if len(actual):  # equal scores may come in either order
            is_other_class = actual.labels[:, None] != expected.labels
            distances, indices = (
                torch.cdist(actual.boxes, expected.boxes, p=1) + is_other_class
            ).min(1)
            assert distances.max() < 0.2 and torch.equal(actual.labels, expected.labels[indices])
            torch.testing.assert_close(actual.scores, expected.scores[indices], atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def exported_detector(dataset_root, tmp_path_factory):
    torch.manual_seed(SEED)
    data = VOCDataModule(dataset_root)
    model = ImprovedFasterRCNN(data.class_names, **SHALLOW_NETWORK, hidden=32, learning_rate=5e-3)
    make_test_trainer(max_epochs=20, check_val_every_n_epoch=20).fit(model, data)
    return model, export_onnx(model, tmp_path_factory.mktemp("onnx") / "model.onnx"), data


def test_int8_export_is_smaller_and_preserves_map(exported_detector, monkeypatch):
    model, file, data = exported_detector
    monkeypatch.setattr(logging.root, "handlers", [])
    int8_path = export_onnx(model, "int8.onnx", int8_photos=[s.path for s in data.samples("train")])
    assert logging.root.handlers == []
    data_types = {tensor.data_type for tensor in onnx.load(int8_path).graph.initializer}
    assert onnx.TensorProto.INT8 in data_types and int8_path.stat().st_size < file.stat().st_size
    float_map, int8_map = (
        evaluate(load_onnx(f), data).raw_metrics["map_50"] for f in (file, int8_path)
    )
    assert float_map > 0.3 and int8_map == pytest.approx(float_map, abs=0.05)
    assert run_without_torch(int8_path, data.samples()[0].path)[0] == data.class_names
    with pytest.raises(LeafspotError, match="not for classifiers"):
        export_onnx(CompactClassifier(["a", "b"]), "other.onnx", int8_photos=data.root)


@pytest.mark.parametrize("activation", [torch.nn.SiLU, torch.nn.Hardswish, torch.nn.GELU])
def test_int8_export_rejects_smooth_activations(activation):
    class Network(torch.nn.Module):  # a whole detector takes ten times as long to trace
        def __init__(self):
            super().__init__()
            layers = [layer for _ in range(3) for layer in (torch.nn.Conv2d(3, 3, 1), activation())]
            self.backbone, self.rpn = torch.nn.Sequential(*layers), torch.nn.Conv2d(3, 1, 1)

        def forward(self, pixels):
            return self.rpn(self.backbone(pixels.permute(2, 0, 1)[None].float()))

    proto = export._trace_network(torch.nn.Sequential(Network()), (8, 8), ["logits"])
    with pytest.raises(LeafspotError, match='size="fast"'):
        quantisation.quantise_detector(proto, [np.zeros((8, 8, 3), np.uint8)])


def test_load_onnx_ignores_unknown_metadata(exported_detector):
    file = onnx.load(exported_detector[1])
    file.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    file.metadata_props.add(key="author", value="a lab")
    onnx.save(file, "annotated.onnx")
    assert load_onnx("annotated.onnx").class_names == exported_detector[0].class_names


def test_exported_detector_runs_without_torch_at_any_size(exported_detector):
    model, file, data = exported_detector
    leaf = Image.open(next(s.path for s in data.samples("test") if len(s.boxes)))
    photos = {
        "leaf": leaf,
        "wide": leaf.resize((300, 211)),
        "blank": Image.new("RGB", (50, 80), "grey"),
    }
    paths = [f"{name}.png" for name in photos]
    for path, image in zip(paths, photos.values(), strict=True):
        image.save(path)
    names, outputs = run_without_torch(file, *paths)
    expected = model.predict(paths, precision="32-true")
    assert names == data.class_names and len(expected[0]) > 0
    for output, detections in zip(outputs, expected, strict=True):
        # The file resizes with another filter, so a score near the threshold may fall either way.
        boxes, scores, labels = map(torch.tensor, output)
        is_confident = detections.scores > model.score_threshold + 0.05
        assert (scores > model.score_threshold + 0.05).sum() <= len(detections)
        if is_confident.any():
            is_same_class = detections.labels[is_confident, None] == labels
            ious, indices = (box_iou(detections.boxes[is_confident], boxes) * is_same_class).max(1)
            assert ious.median() > 0.9 and ious.min() > 0
            torch.testing.assert_close(
                scores[indices], detections.scores[is_confident], atol=0.05, rtol=0
            )
    onnx.checker.check_model(file)
    assert b"site-packages" not in file.read_bytes() and b"faster_rcnn.py" not in file.read_bytes()


def test_onnx_detector_matches_torch_predictions_and_metrics(exported_detector, monkeypatch):
    model, file, data = exported_detector
    loaded, paths = load_model(file), [sample.path for sample in data.samples("test")]
    assert_detections_close(loaded.predict(paths), model.predict(paths, precision="32-true"))
    onnx_metrics, torch_metrics = (
        evaluate(m, data, precision="32-true").raw_metrics for m in (loaded, model)
    )
    assert (
        onnx_metrics["map"] == pytest.approx(torch_metrics["map"], abs=1e-3)
        and onnx_metrics["map_50"] > 0.2
    )
    with pytest.warns(DataWarning, match="left out"):
        evaluate(loaded, VOCDataModule(data.root, split=(0, 0, 1)))
    percents = [
        to_table(SeverityEstimator(m).predict(paths, precision="32-true"))["percent"]
        for m in (loaded, model)
    ]
    assert percents[0].tolist() == pytest.approx(percents[1].tolist(), abs=0.2)

    for variant in (loaded, model):
        monkeypatch.setattr(variant, "framing", Framing(288, 128))
    mosaic = np.tile(np.asarray(Image.open(paths[0])), (2, 3, 1))
    tiled = loaded.predict(mosaic)
    assert_detections_close(tiled, model.predict(mosaic, precision="32-true"))
    assert len(tiled[0]) >= 6


@pytest.mark.parametrize("architecture", ["transfer", "compact"])
def test_onnx_classifier_preserves_calibration(data, architecture):
    names, paths = ["blight", "锈病"], [sample.path for sample in data.samples("test")]
    if architecture == "transfer":
        model = TransferClassifier(names, **TINY, image_size=48, head=CenterLossHead)
    else:
        model = CompactClassifier(names)
    model.temperature = 0.1
    file, expected = export_onnx(model, "model.onnx"), model.predict(paths, precision="32-true")
    stored_names, outputs = run_without_torch(file, *paths)
    assert stored_names == names and model.training
    for raw_outputs, loaded, torch_result in zip(
        outputs, load_onnx(file).predict(paths), expected, strict=True
    ):
        assert loaded.probabilities == pytest.approx(torch_result.probabilities, abs=1e-4)
        assert raw_outputs[0] == pytest.approx(list(torch_result.probabilities.values()), abs=0.01)
    assert FieldDiagnoser(None, None, load_onnx(file)).predict(paths[0])[0].name == expected[0].name


def test_unsupported_model_and_invalid_file_are_rejected(tmp_path):
    with pytest.raises(LeafspotError, match="cannot be exported"):
        export_onnx(ChanVeseSegmenter(), "x.onnx")
    with pytest.raises(CheckpointError, match=r"x\.onnx"):
        load_onnx(write_file(tmp_path / "x.onnx", "not a model"))


def test_exported_tiled_detector_includes_coarse_pass(exported_detector):
    model = copy.deepcopy(exported_detector[0])
    model.framing = Framing(480, 96)  # only the second pass has the scale that it was trained at
    sample = max(exported_detector[2].samples("train"), key=lambda sample: len(sample.boxes))
    Image.open(sample.path).resize((480, 480)).save("large.png")
    _, ((boxes, _, labels),) = run_without_torch(export_onnx(model, "tiled.onnx"), "large.png")
    (expected,) = model.predict("large.png", precision="32-true")
    is_large = (expected.boxes[:, 2:] - expected.boxes[:, :2]).amax(1) > 35
    ious, indices = box_iou(expected.boxes[is_large], torch.tensor(boxes)).max(1)
    is_same = (ious > 0.9) & (torch.tensor(labels)[indices] == expected.labels[is_large])
    assert is_same.float().mean() > 0.6
    onnx.checker.check_model("tiled.onnx")
    assert Path("tiled.onnx").stat().st_size < 1.5 * exported_detector[1].stat().st_size
    assert_detections_close(load_onnx("tiled.onnx").predict("large.png"), [expected])


def test_roi_max_pooling_exports():
    rois = torch.tensor([[0, 3.2, 4.9, 27.4, 21.3], [0, 10, 2, 13, 30], [0, 0, 0, 40, 32]])

    class Network(torch.nn.Module):
        def forward(self, pixels):
            return roi_pool(pixels.permute(2, 0, 1)[None].float(), rois, (3, 2), 0.5)

    pixels = torch.randint(256, (16, 20, 3), dtype=torch.uint8)
    proto = export._trace_network(Network(), (16, 20), ["pooled"])
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert np.array_equal(session.run(None, {"pixels": pixels.numpy()})[0], Network()(pixels))


def test_load_onnx_rejects_checksum_mismatch(exported_detector):
    file = onnx.load(exported_detector[1])
    weight = max(file.graph.initializer, key=lambda weight: len(weight.raw_data))
    weight.raw_data = bytes(len(weight.raw_data))
    onnx.save(file, "damaged.onnx")
    with pytest.raises(CheckpointError, match="damaged"):
        load_onnx("damaged.onnx")
