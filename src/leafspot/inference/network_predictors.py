"""The predictors of a single network, in torch or exported: detections and diagnoses."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from leafspot.errors import check_unit_interval
from leafspot.images.conversion import Size, get_image_size, to_tensor
from leafspot.images.decoding import Photo, load_pixels, open_photo
from leafspot.inference.predictor import Predictor
from leafspot.ops.boxes import rescale_boxes
from leafspot.ops.checks import check_finite
from leafspot.ops.tiling import detect_in_tiles, resize_long_side
from leafspot.results import Detections, Diagnosis
from leafspot.structures import BoxPredictions, Framing


class BoxPredictor(Predictor[Detections]):
    """For a model whose `detect` returns `BoxPredictions` for images no larger than a tile."""

    @property
    def framing(self) -> Framing:
        return self.model.framing or self.model.default_framing

    def load_image(self, photo: Photo) -> tuple[Tensor, Size]:
        pixels, size = load_pixels(photo, self.framing.image_size)
        return to_tensor(pixels), size

    def detect_multiscale(
        self, images: Sequence[Tensor], sizes: Sequence[Size]
    ) -> list[BoxPredictions]:
        """Detect at the model's scale, in tiles if needed. Return CPU boxes, scaled to `sizes`."""
        model, (image_size, tile_size) = self.model, self.framing
        images = [resize_long_side(image, image_size) for image in images]
        if image_size > tile_size:
            nms = partial(model.nms, iou_threshold=model.nms_iou)
            outputs = [detect_in_tiles(model.detect, image, tile_size, nms) for image in images]
        else:  # padding would let one image change another's result, so a batch has one shape
            outputs_by_shape = {
                shape: iter(model.detect([image for image in images if image.shape == shape]))
                for shape in {image.shape for image in images}
            }
            outputs = [next(outputs_by_shape[image.shape]) for image in images]
        # One transfer for the batch, as each waits for a GPU.
        row_counts = [len(output.scores) for output in outputs]
        outputs = BoxPredictions.concatenate(outputs).to("cpu").split(row_counts)
        return [
            output._replace(boxes=rescale_boxes(output.boxes, get_image_size(image), size))
            for output, image, size in zip(outputs, images, sizes, strict=True)
        ]

    def predict_batch(
        self,
        photos: Sequence[Photo],
        images: Sequence[Tensor],
        sizes: Sequence[Size],
        score_threshold: float | None = None,
    ) -> list[Detections]:
        min_score = self.model.score_threshold if score_threshold is None else score_threshold
        check_unit_interval("score_threshold", min_score)
        outputs = self.detect_multiscale(images, sizes)
        selected = (output.select(output.scores >= min_score) for output in outputs)
        return [
            Detections(photo, size, self.model.class_names, *predictions)
            for photo, size, predictions in zip(photos, sizes, selected, strict=True)
        ]


class ClassPredictor(Predictor[Diagnosis]):
    """For a model whose `classify` returns (B, K) probabilities and (B, E) embeddings."""

    def load_image(self, photo: Photo) -> tuple[Tensor, Size]:
        with open_photo(photo) as decoder:
            return to_tensor(decoder.decode((self.model.image_size,) * 2)), decoder.size

    def predict_batch(
        self,
        photos: Sequence[Photo],
        images: Sequence[Tensor],
        sizes: Sequence[Size],
        flips: bool = False,
    ) -> list[Diagnosis]:
        model, flip_axes = self.model, ([], [1], [2], [1, 2]) if flips else ([],)
        views = [model.classify([image.flip(axes) for image in images]) for axes in flip_axes]
        probabilities, embeddings = (torch.stack(c).mean(0).cpu() for c in zip(*views, strict=True))
        check_finite(probabilities, "the probabilities")
        return [
            Diagnosis(
                photo,
                size,
                model.class_names,
                dict(zip(model.class_names, row, strict=True)),
                unsure=max(row) < model.unsure_below,
                embedding=embedding,
                explain=getattr(model, "compute_heatmap", None),
            )
            for photo, size, row, embedding in zip(
                photos, sizes, probabilities.tolist(), embeddings, strict=True
            )
        ]
