"""Evaluating a model on the held-out photos of a DataModule."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import pandas as pd

from leafspot._utils.text import map_class_names
from leafspot.data.catalog.building import Groups
from leafspot.data.datasets.classification import load_crop
from leafspot.data.modules.base import PhotoDataModule
from leafspot.errors import DataError, LeafspotError, check_type, check_unit_interval
from leafspot.evaluation.evaluators import get_evaluator_class
from leafspot.evaluation.evaluators.base import EvaluatedSample, EvaluationContext
from leafspot.evaluation.external import ExternalModelAdapter
from leafspot.evaluation.report import Report, get_subset_names
from leafspot.inference.stages import make_leaf
from leafspot.ops.crops import compute_mask_box
from leafspot.results import Result, Segmentation
from leafspot.structures import SPLITS, Sample, Task

_MAX_LOADED_CROPS = 256


def evaluate(
    model: Any,
    data: PhotoDataModule,
    split: str = "test",
    *,
    by: Groups | None = None,
    **options: Any,
) -> Report:
    """Compute the metrics of `model.predict` on a split.

    Photos that the model was trained or tuned on are excluded, and so are their duplicates.

    Args:
        model: Any leafspot model. For another library's, a function of a photo's path, or a pandas
            table of its predictions.
        data: Boxes for a detector, classes for a classifier, and masks for a segmenter or for
            severity. A locator takes boxes or masks, and a field pipeline classes or masks.
        split: `"test"`, `"val"` or `"train"`.
        by: Gives each photo's subset in `Report.breakdown`: a function of its path, or a mapping
            from its name.
        **options: For `predict`.

    Returns:
        The metrics, with their intervals and plots.

    Raises:
        DataError: If `split` has no usable photo, or another library's prediction is invalid.
        LeafspotError: If `split` or `score_threshold` is invalid, or the model lacks a class.
        TypeError: If `data` has no ground truth for the model's task.

    Examples:
        >>> report = leafspot.evaluate(detector, data)
        >>> report.metrics["samples"] == len(data.samples("test")), list(report.per_class)
        (True, ['blight', 'rust'])
    """
    check_data_module(data)
    _check_split(data, split)
    if (threshold := options.get("score_threshold")) is not None:
        check_unit_interval("score_threshold", threshold)
    is_table, model_name = isinstance(model, pd.DataFrame), type(model).__name__
    if not isinstance(getattr(model, "task", None), Task):
        check_type(callable(model) or is_table, model, "a model, such as load_model(path) returns")
        model, model_name = ExternalModelAdapter(model, data, split), "External predictions"
    ground_truth = get_evaluator_class(model.task, data).ground_truth
    entries = _select_entries(model, data, split)
    samples = [entry.sample for entry in entries]
    if by is not None:  # raises for an invalid `by` before the predictions, which are slow
        get_subset_names([sample.path for sample in samples], by)
    label_map = [0] * len(data.class_names)
    if ground_truth != "masks" and model.task is not Task.LEAF_DETECTION:
        label_map = map_class_names(data.class_names, model.class_names)
    if ground_truth == "boxes":
        threshold = model.score_threshold if threshold is None else threshold
        options["score_threshold"] = 0  # average precision needs every box

    # A classifier's sample has a box if it is a crop, which distinguishes those of one photo.
    has_crops = ground_truth == "labels" and any(len(sample.boxes) for sample in samples)
    results: list[Result] = []
    for batch in filter(None, (samples[:1], samples[1:])):  # the first sample is the warm-up
        start_time = time.perf_counter()
        results += _predict_samples(model, data, batch, has_crops, options)
    seconds = time.perf_counter() - start_time
    costs = {} if is_table else {"seconds_per_photo": seconds / len(batch)}
    costs |= {"model_megabytes": model.size_bytes / 1e6} if model.size_bytes else {}

    # The predictions of an external model on masks have now determined its task.
    evaluator_class = get_evaluator_class(model.task, data)
    context = EvaluationContext(model.task, data, label_map, threshold)
    evaluated_samples = [
        EvaluatedSample(
            sample=sample,
            identity=(
                entry.digest,
                *(sample.boxes.flatten().round().tolist() if has_crops else ()),
            ),
            group=entry.group,
            result=result,
            statistics=evaluator_class.compute_statistics(result, sample, context),
        )
        for entry, sample, result in zip(entries, samples, results, strict=True)
    ]
    evaluator = evaluator_class(evaluated_samples, model.class_names)
    report = Report(evaluator, data.root, costs, model.history)
    report.title = f"{model_name} on {data.root.name}, {split} split"
    report.split, report.excluded_count = split, len(data.samples(split)) - len(samples)
    if model.task is Task.SEVERITY and not report.metrics["diseased"]:
        raise DataError(
            f"{data.root}: no {split} mask has a lesion to evaluate severity against. Pass the "
            "lesions' value or colour, as in MaskDataModule(..., lesion=(255, 0, 0))."
        )
    report.breakdown = None if by is None else report.by(by)
    return report


def _predict_samples(
    model: Any, data: Any, samples: Sequence[Sample], has_crops: bool, options: dict[str, Any]
) -> Iterator[Result]:
    """Yield results that refer to each photo's path, so that no crop stays in memory."""
    if model.task is Task.LEAF_SEGMENTATION and data.with_boxes and hasattr(model, "segment"):
        for sample in samples:
            mask = model.segment(sample.path, compute_mask_box(data.masks_of(sample)[0]))
            yield Segmentation(sample.path, sample.size, ["leaf"], make_leaf(mask, sample.size))
    elif has_crops:
        for batch in batched(samples, _MAX_LOADED_CROPS, strict=False):
            results = zip(model.predict(list(map(load_crop, batch)), **options), batch, strict=True)
            yield from (replace(result, photo=sample.path) for result, sample in results)
    else:
        yield from model.predict([sample.path for sample in samples], **options)


def check_data_module(data: object) -> None:
    expected = "data as a DataModule, such as VOCDataModule(root)"
    check_type(isinstance(data, PhotoDataModule), data, expected)


def _check_split(data: PhotoDataModule, split: str) -> None:
    if split not in SPLITS:
        raise LeafspotError(f"split must be one of {SPLITS}, not {split!r}.")
    if split == "test" and not data.samples("test") and data.samples("val"):
        raise DataError(
            f'{data.root}: has no test split. Pass split="val" to score the validation photos, '
            "which is optimistic if they selected the weights or threshold. For unbiased metrics, "
            "use cross_validate(build_model, data), or add a test directory."
        )


def _select_entries(model: Any, data: PhotoDataModule, split: str) -> list[Any]:
    """Return the catalog entries of `split` that `model` was not fitted on: at least one."""
    if entries := data.held_out(split, model):
        return entries
    if sample_count := len(data.samples(split)):
        raise DataError(
            f"{data.root}: the {split} split has no photos that can be used. All {sample_count} "
            "are duplicates of photos that the model was fitted on, or share a group with one."
        )
    raise data.make_empty_split_error(split)
