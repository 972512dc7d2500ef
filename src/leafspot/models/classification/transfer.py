"""A classifier on a pretrained backbone."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from leafspot._utils.arguments import get_changed_attributes
from leafspot.errors import LeafspotError
from leafspot.models.classification.base import ClassificationModel, are_cached_features
from leafspot.models.digest import compute_digest
from leafspot.models.fitting import find_trainer, get_time_fraction
from leafspot.models.optimisation import get_progress
from leafspot.nn.backbones import FeatureBackbone
from leafspot.nn.heads import ClassHead, HeadFactory, build_head
from leafspot.nn.standardise import Standardise
from leafspot.structures import DataRequest, FeatureEncoder

_DEFAULT_BACKBONE = "convnext_atto.d2_in1k"
_DEFAULT_BACKBONE_SIZE = 320  # small lesions gain from more than the 224 it was trained at
_VIEW_TIME_FRACTION = 0.5  # of max_time, after which no further views are computed
_UNFREEZE_START, _UNFREEZE_END = 0.2, 0.6  # fractions of the run


class TransferClassifier(ClassificationModel):
    """Classifies the disease in a photo from the last few feature maps of any timm backbone.

    Args:
        class_names: The diseases.
        backbone: Any timm model that gives feature maps, or `"alexnet"`.
        pretrained: Start the backbone from its published weights.
        head: A `ClassHead` subclass, or a `functools.partial` of one.
        mode: `"frozen"` trains on features that are computed once. `"gradual"` starts frozen and
            then unfreezes from the top down. `"finetune"` trains everything from the start.
        views: How many views of each photo the frozen mode computes; all but one are augmented.
        stages: How many of the backbone's last feature maps are pooled. Early ones carry texture.
        spread: Pool each channel's standard deviation too: a small lesion hardly moves its mean.
        hidden: Width of the trainable embedding, which the head receives.
        dropout: On the pooled features.
        image_size: Photos are resized to this square; by default the size the weights expect.
        unsure_below: A diagnosis of lower probability is flagged.
        learning_rate: The peak learning rate of AdamW. The backbone gets a tenth.
        weight_decay: Of AdamW.

    Raises:
        ValueError: `mode` is unknown, or `views` or `stages` is below 1.

    Examples:
        >>> model = leafspot.TransferClassifier(data.class_names, pretrained=False, image_size=64)
        >>> model(torch.rand(4, 3, 64, 64)).shape
        torch.Size([4, 2])
    """

    backbone_lr_multiplier = 0.1

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        backbone: str = _DEFAULT_BACKBONE,
        pretrained: bool = True,
        head: HeadFactory = ClassHead,
        mode: Literal["frozen", "gradual", "finetune"] = "frozen",
        views: int = 3,
        stages: int = 3,
        spread: bool = True,
        hidden: int = 256,
        dropout: float = 0.5,
        image_size: int | None = None,
        unsure_below: float = 0.7,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.05,
    ) -> None:
        if views < 1 or stages < 1:
            raise ValueError(f"views and stages must be at least 1, not {views} and {stages}.")
        image_size = image_size or (
            _DEFAULT_BACKBONE_SIZE if backbone == _DEFAULT_BACKBONE else None
        )
        network = FeatureBackbone(backbone, pretrained, map_count=stages, image_size=image_size)
        super().__init__(class_names, network.input_size, unsure_below, learning_rate, weight_decay)
        self.backbone: FeatureBackbone = network
        self.mode, self.views, self.spread = mode, views, spread
        width = (1 + spread) * sum(network.channels)
        self.embedding = nn.Sequential(
            Standardise(width), nn.Dropout(dropout), nn.Linear(width, hidden)
        )
        # The default initialisation would mask a few dozen photos' signal with a random projection.
        nn.init.normal_(self.embedding[-1].weight, std=0.06 / width**0.5)  # type: ignore[arg-type]
        self.head = build_head(head, hidden, len(self.class_names))
        self.to(memory_format=torch.channels_last)
        self._frozen_parameters: list[nn.Parameter] = []

    @property
    def mode(self) -> str:
        return vars(self)["mode"]

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in ("frozen", "gradual", "finetune"):
            raise ValueError(f'mode must be "frozen", "gradual" or "finetune", not {mode!r}.')
        if mode != vars(self).get("mode"):
            self.backbone.requires_grad_(mode != "frozen").train(self.training)
        vars(self)["mode"] = mode  # where it is saved like any attribute

    def pool(self, feature_maps: Sequence[Tensor]) -> Tensor:
        statistics = []
        for feature_map in feature_maps:
            mean = feature_map.float().mean((2, 3), keepdim=True)
            statistics.append(mean.flatten(1))
            if self.spread:
                variance = (feature_map - mean).square().mean((2, 3))
                # sqrt(variance + 1e-8), rescaled: ONNX's optimiser drops so small an addend.
                statistics.append((1e4 * variance + 1e-4).sqrt() / 100)
        return torch.cat(statistics, dim=1)

    def _extract_differentiable_maps(self, images: Tensor) -> list[Tensor]:
        # Each map is pooled directly, so its path through the later ones would count twice.
        with torch.no_grad():
            return [feature_map.clone().requires_grad_() for feature_map in self.backbone(images)]

    def make_data_request(self) -> DataRequest:
        trainer = find_trainer(self)
        is_fitting = trainer is not None and trainer.state.fn == "fit"
        encoder = self.cacheable_encoder() if is_fitting else None
        return replace(super().make_data_request(), encoder=encoder)

    def cacheable_encoder(self) -> FeatureEncoder | None:
        """Return what a DataModule needs to cache features, or None if they could change."""
        is_frozen = self.mode == "frozen" and not self._is_backbone_trained()
        if not is_frozen or (probe := self._probe_pooling()) is None:
            return None

        def encode_images(images: Sequence[Tensor]) -> Tensor:
            with self.inference_mode():
                return self.extract_features(images).cpu()

        def has_time() -> bool:
            return get_time_fraction(self.trainer) < _VIEW_TIME_FRACTION

        settings: list[Any] = [self.backbone.out_indices, probe.tolist(), self.device.type]
        if type(self).pool is not TransferClassifier.pool:  # any of its settings may matter
            settings += [self._arguments, get_changed_attributes(self)]
        key = (type(self), compute_digest([self.backbone], settings))
        return FeatureEncoder(encode_images, key, self.views, has_time)

    def _probe_pooling(self) -> Tensor | None:
        """Return the output of `pool` for fixed inputs, which distinguishes a subclass's settings.

        Return None if it trains, keeps statistics or draws random numbers.
        """
        extract_features = getattr(self.extract_features, "__func__", None)
        children = {m for m in self.children() if not isinstance(m, Metric | MetricCollection)}
        has_extra_children = children != {self.backbone, self.embedding, self.head}
        if extract_features is not ClassificationModel.extract_features or has_extra_children:
            return None
        generator = torch.Generator().manual_seed(0)
        feature_maps = [
            torch.randn(2, channel_count, 8, 8, generator=generator).to(self.device)
            for channel_count in self.backbone.channels
        ]
        with (
            isolate_rng(self.device.type == "cuda"),
            self.inference_mode("32-true"),
            torch.enable_grad(),
        ):
            try:
                expected = self.pool(feature_maps)
            except RuntimeError:  # it needs the feature maps' true sizes
                return None
            self.training, was_training = True, self.training
            actual, self.training = self.pool(feature_maps), was_training
        is_constant = not actual.requires_grad and torch.equal(actual, expected)  # false with NaN
        return actual if is_constant else None

    def _is_backbone_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.backbone.parameters())

    def setup(self, stage: str) -> None:
        self._unfreeze_parameters()  # after an interrupted run
        super().setup(stage)

    def teardown(self, stage: str) -> None:
        self._unfreeze_parameters()
        super().teardown(stage)

    def _unfreeze_parameters(self) -> None:
        while self._frozen_parameters:
            self._frozen_parameters.pop().requires_grad_(True)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if are_cached_features(batch[0]) and self._is_backbone_trained():
            raise LeafspotError(
                'The backbone was unfrozen during fit, but mode="frozen" caches features. '
                'Pass mode="gradual" or mode="finetune".'
            )
        if self.mode != "finetune":
            self.backbone.eval()  # frozen means batch-norm statistics too
        if self.mode == "gradual":
            self._unfreeze_parameters()
            progress = get_progress(self.trainer, self.global_step)
            frozen_fraction = (_UNFREEZE_END - progress) / (_UNFREEZE_END - _UNFREEZE_START)
            parameters = [p for p in self.backbone.parameters() if p.requires_grad]
            self._frozen_parameters = parameters[: max(round(len(parameters) * frozen_fraction), 0)]
            if self.trainer.world_size == 1:  # DDP must keep the set of gradients it began with
                for parameter in self._frozen_parameters:
                    parameter.requires_grad_(False)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        for parameter in self._frozen_parameters:
            parameter.grad = None
