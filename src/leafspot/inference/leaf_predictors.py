"""The predictors that extract leaves: their masks, diagnoses and severities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leafspot.images.conversion import Size, get_image_size, to_pixels
from leafspot.images.decoding import Photo
from leafspot.inference.predictor import Predictor
from leafspot.inference.stages import find_leaves, make_leaf, run_stage
from leafspot.ops.chan_vese.lesion_segmentation import segment_lesions
from leafspot.phenotyping.measurement import MAX_LABEL, Lesion, make_leaf_map, measure_leaves
from leafspot.results import FieldDiagnosis, Segmentation, Severity
from leafspot.structures import Leaf


class MaskPredictor(Predictor[Segmentation]):
    """For a model whose call returns a bool (H, W) mask for each image."""

    max_long_side = 1024
    max_batch_pixels = 4 * max_long_side**2  # the solver's grids are small, and gain from a batch

    def predict_batch(
        self, photos: Sequence[Photo], images: Sequence[Tensor], sizes: Sequence[Size]
    ) -> list[Segmentation]:
        return [
            Segmentation(photo, size, self.model.class_names, make_leaf(mask, size))
            for photo, size, mask in zip(photos, sizes, self.model(images), strict=True)
        ]


class FieldPredictor(Predictor[FieldDiagnosis]):
    """For a model with `locator`, `segmenter` and `classifier` stages, each of them optional."""

    max_long_side = 1536

    def find_main_leaves(
        self, images: Sequence[Tensor], sizes: Sequence[Size]
    ) -> list[Leaf | None]:
        leaves = find_leaves(self.model.locator, self.model.segmenter, images, sizes, max_count=1)
        return [next(iter(image_leaves), None) for image_leaves in leaves]

    def predict_batch(
        self,
        photos: Sequence[Photo],
        images: Sequence[Tensor],
        sizes: Sequence[Size],
        **options: Any,
    ) -> list[FieldDiagnosis]:
        """`options` go to the classifier."""
        leaves = self.find_main_leaves(images, sizes)
        results = [
            FieldDiagnosis(photo, size, self.model.class_names, leaf)
            for photo, size, leaf in zip(photos, sizes, leaves, strict=True)
        ]
        if self.model.classifier is not None:
            crops = [
                leaf.get_masked_crop(to_pixels(image), size)
                for leaf, image, size in zip(leaves, images, sizes, strict=True)
                if leaf
            ]
            diagnoses = run_stage(self.model.classifier, crops, **options)
            leaf_results = [result for result in results if result.leaf_found]
            for result, diagnosis in zip(leaf_results, diagnoses, strict=True):
                result.probabilities, result.unsure = diagnosis.probabilities, diagnosis.unsure
                result.embedding = diagnosis.embedding
        return results


class SeverityPredictor(Predictor[Severity]):
    """For a model with `detector`, `segmenter` and `locator` stages."""

    @property
    def max_long_side(self) -> int:
        framing = getattr(self.model.detector, "framing", None)
        return max(2048, framing.image_size if framing else 0)  # never below the detector's scale

    def predict_batch(
        self,
        photos: Sequence[Photo],
        images: Sequence[Tensor],
        sizes: Sequence[Size],
        pixels_per_mm: float | None = None,
        **options: Any,
    ) -> list[Severity]:
        """`pixels_per_mm` replaces the model's; `options` go to the detector."""
        model, names = self.model, self.model.class_names
        scale = model.pixels_per_mm if pixels_per_mm is None else pixels_per_mm
        if scale is not None and not scale > 0:
            raise ValueError(f"pixels_per_mm must be positive, not {scale}.")
        batch_detections = run_stage(model.detector, list(map(to_pixels, images)), **options)
        batch_leaves = find_leaves(model.locator, model.segmenter, images, sizes, MAX_LABEL)
        results = []
        for photo, image, size, leaves, detections in zip(
            photos, images, sizes, batch_leaves, batch_detections, strict=True
        ):
            leaf_map = make_leaf_map(leaves, get_image_size(image), size)
            lesions = _segment_detections(image, leaf_map, detections, names)
            boxes = [leaf.box for leaf in leaves]
            results.append(measure_leaves(photo, size, leaf_map, boxes, lesions, names, scale))
        return results


@torch.autocast("cpu", enabled=False)
def _segment_detections(
    image: Tensor, leaf_map: Tensor, detections: Any, class_names: Sequence[str]
) -> list[Lesion]:
    """Return the lesion of each detection that is on a leaf and among `class_names`."""
    labels = {i: class_names.index(n) for i, n in enumerate(detections.names) if n in class_names}
    boxes = torch.as_tensor(detections.boxes).float()[list(labels)]
    masks = segment_lesions(image, leaf_map, boxes)
    return [(*masks[row], label) for row, label in enumerate(labels.values()) if row in masks]
