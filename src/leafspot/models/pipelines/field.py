"""Locate the leaf, segment it, and classify its disease."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from leafspot.errors import LeafspotError
from leafspot.images.conversion import get_image_size, to_pixels, to_tensor
from leafspot.inference.leaf_predictors import FieldPredictor
from leafspot.inference.stages import Classifier, Locator, Segmenter
from leafspot.models.classification.base import Batch, ClassificationModel
from leafspot.models.dataset_info import get_dataset_info
from leafspot.models.digest import compute_digest
from leafspot.models.pipelines.base import Pipeline, StageHooks
from leafspot.results import FieldDiagnosis
from leafspot.structures import DataRequest, Leaf, LeafExtractor, Task


class FieldDiagnoser(Pipeline[FieldDiagnosis]):
    """Diagnoses the main leaf of a field photo, with a classifier of leaves on black.

    `Trainer.fit` trains the classifier on the leaves that the other two stages extract from the
    training photos. Those two stages do not change.

    Args:
        locator: A trained `LeafLocator` or any other `Locator`, or None to use the whole photo.
        segmenter: A `ChanVeseSegmenter` or any other `Segmenter`, or None to use the whole box.
        classifier: Any `Classifier`, or None for the box and mask alone.

    Examples:
        >>> model = leafspot.FieldDiagnoser(None, leafspot.ChanVeseSegmenter(), classifier)
        >>> (result,) = model.predict(photos[0])
        >>> result.leaf_found, list(result.probabilities)
        (True, ['blight', 'rust'])
    """

    task, predictor_class = Task.FIELD_DIAGNOSIS, FieldPredictor
    stage_names = ("locator", "segmenter", "classifier")

    def __init__(
        self,
        locator: Locator | None = None,
        segmenter: Segmenter | None = None,
        classifier: Classifier | None = None,
    ) -> None:
        super().__init__()
        self.locator, self.segmenter, self.classifier = locator, segmenter, classifier
        self._frozen_parameters: list[nn.Parameter] = []

    @property
    def class_names(self) -> list[str]:  # type: ignore[override]
        return getattr(self.classifier, "class_names", ["leaf"])

    @property
    def history(self) -> list[dict[str, float]]:  # type: ignore[override]
        return getattr(self.classifier, "history", [])

    @property
    def _trained_stage(self) -> ClassificationModel:
        if not isinstance(self.classifier, ClassificationModel):
            raise LeafspotError(
                "A Trainer fits and tests a FieldDiagnoser's classifier, which must be one of "
                f"leafspot's, not a {type(self.classifier).__name__}. Train the locator by "
                "itself, and score masks with evaluate."
            )
        return self.classifier

    def make_data_request(self) -> DataRequest:
        """Add to the classifier's request that each photo's leaf be extracted once."""
        extractor = FieldDiagnoser(self.locator, self.segmenter).to(self.device)

        def find_leaves(paths: Sequence[Path]) -> list[Leaf | None]:
            return [result.leaf for result in extractor.predict(paths)]

        key = compute_digest([self.locator, self.segmenter], None)
        return replace(
            getattr(self.classifier, "make_data_request", DataRequest)(),
            fit_fingerprints=self.fit_fingerprints,
            leaf_extractor=LeafExtractor(find_leaves, key, FieldPredictor.max_long_side),
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "predict":
            self._trained_stage.setup(stage)
            self._set_stage_hooks(StageHooks(self, self._trained_stage))
        if stage == "fit" and isinstance(self.locator, nn.Module):
            self._frozen_parameters += [p for p in self.locator.parameters() if p.requires_grad]
            self.locator.requires_grad_(False)  # or DDP would wait for its gradients

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._set_stage_hooks()
        while self._frozen_parameters:
            self._frozen_parameters.pop().requires_grad_(True)

    def on_train_start(self) -> None:
        if not any(isinstance(c, StageHooks) for c in self.trainer.callbacks):  # type: ignore[attr-defined]
            # Lightning's Tuner replaces all callbacks for its trial runs.
            self._set_stage_hooks(StageHooks(self, self._trained_stage))
            self._trained_stage.on_train_start()

    def _set_stage_hooks(self, *hooks: StageHooks) -> None:
        trainer: Any = self.trainer
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, StageHooks)]
        trainer.callbacks += hooks

    def _extract_leaves(self, batch: Batch, loader: Any) -> Batch:
        """Return `batch` with each image replaced by its leaf, unless its dataset did that."""
        if (info := get_dataset_info(loader)) and info.is_leaf_extracted:
            return batch
        images, sizes = list(batch[0]), list(map(get_image_size, batch[0]))
        with self.inference_mode():
            leaves = FieldPredictor(self).find_main_leaves(images, sizes)
        is_fitting = self.trainer.state.fn == "fit"  # otherwise an image without a leaf is black
        crops = [
            to_tensor(leaf.get_masked_crop(to_pixels(image), size)) if leaf else image * is_fitting
            for leaf, image, size in zip(leaves, images, sizes, strict=True)
        ]
        return crops, batch[1]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        batch = self._extract_leaves(batch, self.trainer.train_dataloader)
        return self._trained_stage.training_step(batch, batch_idx)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        batch = self._extract_leaves(batch, self.trainer.val_dataloaders)
        self._trained_stage.validation_step(batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        batch = self._extract_leaves(batch, self.trainer.test_dataloaders)
        self._trained_stage.test_step(batch, batch_idx)

    def configure_optimizers(self) -> Any:
        return self._trained_stage.configure_optimizers()

    def configure_gradient_clipping(self, *args: Any, **kwargs: Any) -> None:
        self._trained_stage.configure_gradient_clipping(*args, **kwargs)
