"""The detector's batched parts: against loops over images, and their operator calls and memory."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_area, box_iou, generalized_box_iou_loss, nms

from leafspot import (
    NMS,
    CenterLossHead,
    ClassHead,
    DetectionTarget,
    ImageBatch,
    ImprovedFasterRCNN,
    LeafLocator,
    PredictionBatch,
    RankSortLoss,
    RegionProposalNetwork,
    RoIHead,
    TargetBatch,
)
from leafspot.losses.softmax import SoftmaxLoss
from leafspot.nn.nms import apply_batched_nms, apply_cluster_nms
from leafspot.ops.anchors import assign_anchors
from leafspot.ops.boxes import decode_boxes
from leafspot.ops.region_sampling import match_regions, sample_regions

SHALLOW = {"backbone": "test_resnet", "pretrained": False, "width": 16}
make_detector = partial(ImprovedFasterRCNN, ["blight", "rust"], **SHALLOW, hidden=16)


def make_boxes(*shape):
    corners = torch.rand(*shape, 2) * 40
    return torch.cat([corners, corners + 8 + 16 * torch.rand(*shape, 2)], -1)


def make_target(count, ignored_count=0):
    labels = torch.randint(2, (count + ignored_count,))
    return DetectionTarget(
        make_boxes(count), labels[:count], make_boxes(ignored_count), labels[count:]
    )


def make_proposals(counts):
    shape = (len(counts), max(counts))
    scores = torch.rand(shape).sort(descending=True).values
    is_valid = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
    return PredictionBatch(make_boxes(*shape), scores, torch.zeros(shape).long(), is_valid)


def is_ignored(boxes, target):
    is_covered = torch.zeros(len(boxes), dtype=torch.bool)
    for region in target.ignored_boxes:
        is_covered |= (
            box_area(boxes.clamp(region[:2].repeat(2), region[2:].repeat(2))) > box_area(boxes) / 2
        )
    return is_covered


class OperatorRecorder(TorchDispatchMode):
    """Records the operator calls, those that read values on the host, and the largest tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.host_reads, self.max_bytes = Counter(), [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, result = operator.name(), operator(*args, **kwargs or {})
        self.calls[name] += 1
        if name.startswith(("aten::index.", "aten::index_put")):
            is_read = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            is_read = name == "torchvision::nms" or bool(tags & set(operator.tags))
        self.host_reads += [name] * is_read
        if torch.is_tensor(result):
            self.max_bytes = max(self.max_bytes, result.untyped_storage().nbytes())
        return result


def record_losses(model, targets, side_length=64):
    images = ImageBatch.from_images([torch.rand(3, side_length, side_length) for _ in targets])
    targets = TargetBatch.from_targets(targets)
    with OperatorRecorder() as recorder, pytest.MonkeyPatch.context() as patch:
        for name in ("tolist", "numpy"):  # on the CPU these bypass the dispatcher
            patch.setattr(torch.Tensor, name, None)
        loss = sum(model.losses(images, targets).values())
        loss.backward()
    assert loss.isfinite()
    return recorder


@pytest.mark.parametrize(
    "make_model",
    [
        make_detector,
        partial(make_detector, loss="rank_sort", head=CenterLossHead),
        partial(make_detector, roi_pooling="max", head=CenterLossHead),
        partial(LeafLocator, **SHALLOW),
    ],
    ids=["softmax", "rank_sort", "max_pooling", "locator"],
)
def test_losses_call_the_same_operators_at_any_batch_size_with_no_host_read(make_model):
    model = make_model()
    small = record_losses(model, [make_target(3), make_target(2)])
    model.zero_grad()
    large = record_losses(model, [make_target(5 * index, index) for index in range(16)])
    assert small.calls.total() == large.calls.total() and small.calls == large.calls
    assert small.host_reads == large.host_reads == []


@pytest.mark.parametrize("loss", ["softmax", "rank_sort"])
def test_nine_thousand_boxes_need_no_large_tensor(loss):
    targets = [make_target(9000), make_target(0, 9000)]
    recorder = record_losses(make_detector(loss=loss), targets, side_length=128)
    assert recorder.max_bytes < 50e6  # a matrix of all pairs of boxes would take 324 MB


@pytest.mark.parametrize("loss", ["softmax", "rank_sort"])
def test_diverged_rpn_gives_a_nan_loss(loss):
    model = make_detector(loss=loss)
    model.rpn.hidden[0].weight.data.fill_(torch.nan)
    assert model.losses([torch.rand(3, 64, 64)], [make_target(2)])["proposal_score"].isnan()


def test_head_without_a_mask_parameter_receives_foreground_rows_for_one_host_read():
    class RecordingHead(ClassHead):
        def penalty(self, features, labels):
            calls.append((len(features), set(map(int, labels))))
            return features.square().mean()

        def update(self, features, labels):
            calls.append((len(features), set(map(int, labels))))

    calls, target = [], make_target(3)._replace(labels=torch.ones(3).long())
    recorder = record_losses(make_detector(head=RecordingHead), [target, make_target(0)])
    (penalty_call, update_call) = calls
    assert penalty_call == update_call and 3 <= penalty_call[0] <= 32 and penalty_call[1] == {1}
    assert recorder.host_reads.count("aten::nonzero") == 1


def test_rpn_losses_match_a_loop_over_images():
    rpn = RegionProposalNetwork(4, [8, 16], [12, 24, 48], [0.5, 1, 2])
    outputs = rpn([torch.randn(3, 4, 8, 8), torch.randn(3, 4, 4, 4)])
    targets = [make_target(12, 1), make_target(0, 2), make_target(1)]
    score_total, box_losses, ious = 0, [], []
    for logits, deltas, target in zip(outputs.logits[..., 0], outputs.deltas, targets, strict=True):
        score_targets, is_counted = torch.zeros_like(logits), ~is_ignored(outputs.anchors, target)
        if count := len(target.boxes):
            choices, is_assigned = assign_anchors(
                outputs.levels, target.boxes[None], torch.ones(1, count).bool()
            )
            indices, gt_boxes = choices[is_assigned], target.boxes[is_assigned.nonzero()[:, 1]]
            boxes = decode_boxes(deltas[indices], outputs.anchors[indices])
            ious.append(box_iou(boxes.detach(), gt_boxes).diag().clamp(min=0.01))
            score_targets[indices], is_counted[indices] = ious[-1], True
            box_losses.append(generalized_box_iou_loss(boxes, gt_boxes))
        losses = binary_cross_entropy_with_logits(logits, score_targets, reduction="none")
        score_total += (losses * (logits.sigmoid() - score_targets) ** 2)[is_counted].sum()
    expected = [2 * score_total / torch.cat(ious).sum(), 2 * torch.cat(box_losses).mean()]
    assert_same_terms(rpn.losses(outputs, TargetBatch.from_targets(targets)), expected, rpn)


def assert_same_terms(terms, expected, module):
    torch.testing.assert_close(list(terms.values()), expected)
    gradients = [
        torch.autograd.grad(sum(values), list(module.parameters()), retain_graph=True)
        for values in (terms.values(), expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("loss", [SoftmaxLoss, RankSortLoss])
def test_roi_losses_match_a_loop_over_images(loss):
    roi_head = RoIHead(4, [8], 2, hidden=16, head=CenterLossHead, loss=loss).eval()
    feature_maps, proposals = [torch.randn(3, 4, 8, 8)], make_proposals([40, 25, 10])
    targets, columns = [make_target(6, 1), make_target(0, 2), make_target(2)], []
    for index, target in enumerate(targets):
        regions = torch.cat([proposals.boxes[index, proposals.is_valid[index]], target.boxes])
        for region, is_covered in zip(regions, is_ignored(regions, target), strict=True):
            ious = box_iou(region[None], target.boxes)[0]
            if (ious >= 0.5).any():
                columns.append(
                    (region, index, target.labels[ious.argmax()], target.boxes[ious.argmax()])
                )
            elif not is_covered:
                columns.append((region, index, 2, region))
    regions, indices, labels, gt_boxes = (
        torch.stack(list(map(torch.as_tensor, column))) for column in zip(*columns, strict=True)
    )
    features, logits, boxes = roi_head(feature_maps, regions, indices)
    rows = (labels < 2).nonzero()[:, 0]
    box_losses = generalized_box_iou_loss(boxes[rows], gt_boxes[rows])
    penalty = roi_head.head.penalty(features[rows], labels[rows])
    if loss is SoftmaxLoss:
        expected = [
            cross_entropy(pad(logits, (0, 1)), labels),
            2 * box_losses.mean(),
            penalty * len(rows) / len(labels),
        ]
    else:
        ious = box_iou(boxes[rows].detach(), gt_boxes[rows]).diag()
        score_loss = loss()(logits, torch.zeros_like(logits).index_put((rows, labels[rows]), ious))
        box_loss = box_losses @ logits[rows, labels[rows]].detach().sigmoid()
        expected = [score_loss, box_loss * (score_loss / box_loss).detach(), penalty]
    terms = roi_head.losses(feature_maps, proposals, TargetBatch.from_targets(targets), 1000)
    assert_same_terms(terms, expected, roi_head)


def test_sampling_takes_up_to_half_positives_and_fills_with_negatives():
    targets = TargetBatch.from_targets([make_target(count) for count in (10, 1, 0, 0)])
    regions = match_regions(make_proposals([200, 60, 60, 5]), targets, max_gt_count=8)
    sample = sample_regions(regions, 16)
    assert sample.is_valid.sum(1).tolist() == [16, 16, 16, 5]
    assert torch.equal(sample.is_positive.sum(1), regions.is_positive.sum(1).clamp(max=8))
    ious = box_iou(sample.boxes[0], targets.boxes[0]).amax(1)
    assert torch.equal(sample.is_positive[0], ious >= 0.5)
    assert not torch.equal(sample.boxes, sample_regions(regions, 16).boxes)


@pytest.mark.parametrize("suppress", [NMS(), apply_cluster_nms], ids=["greedy", "cluster"])
def test_nms_matches_torchvision_on_each_image(suppress):
    counts = [384, 50, 0]
    proposals = make_proposals(counts)
    for (boxes, scores, _, is_kept), count in zip(
        zip(*suppress(proposals, 0.7), strict=True), counts, strict=True
    ):
        expected = nms(boxes[:count], scores[:count], 0.7)
        assert is_kept.nonzero()[:, 0].tolist() == sorted(expected.tolist())


def test_inference_on_a_batch_matches_each_image_alone():
    rpn, roi_head = RegionProposalNetwork(4, [8], [16], [0.5, 1, 2]), RoIHead(4, [8], 2, hidden=16)
    torch.nn.init.normal_(rpn.predictors[0].weight[::5], std=0.2)  # saturated scores would tie
    features = torch.randn(3, 4, 16, 16) * torch.tensor([0.01, 10, 10]).view(3, 1, 1, 1)
    sizes = torch.tensor([[128, 128], [128, 128], [40, 90]])

    def detect(rows):
        proposals = rpn.inference(rpn([features[rows]]), sizes[rows], 5, 700, 0.001)
        predictions = roi_head.inference([features[rows]], proposals, sizes[rows])
        return proposals.is_valid.sum(1), predictions.to_list()

    counts, actual = detect(slice(3))
    assert len(counts.unique()) > 1
    for index, predictions in enumerate(actual):
        (count,), (expected,) = detect(slice(index, index + 1))
        assert count == counts[index] and (predictions.boxes <= sizes[index].repeat(2)).all()
        torch.testing.assert_close(predictions.scores, expected.scores, atol=1e-4, rtol=0)
        assert box_iou(predictions.boxes, expected.boxes).amax(1).min() > 0.99


@pytest.mark.parametrize("iou_threshold", [0, 0.4])
def test_batched_nms_matches_the_loop_over_images(iou_threshold):
    predictions = make_proposals([60, 0, 35])
    # Each box of this chain overlaps only the next, so its result takes 30 iterations.
    predictions.boxes[0, :30] = torch.arange(30.0)[:, None] * torch.tensor([3, 0, 3, 0]) + 100
    predictions.boxes[0, :30, 2:] += 10
    predictions.labels[:, 30:] = torch.randint(2, (3, 30))
    predictions = PredictionBatch(*(column.roll(7, 1) for column in predictions))
    expected = NMS()(predictions, iou_threshold).is_valid
    assert torch.equal(apply_batched_nms(predictions, iou_threshold).is_valid, expected)


def test_losses_copy_no_constant_from_the_host():
    """A CUDA graph cannot capture such a copy."""
    recorder = record_losses(make_detector(head=CenterLossHead), [make_target(3, 1)] * 2)
    assert "aten::lift_fresh" not in recorder.calls
