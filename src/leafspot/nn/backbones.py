"""Backbones from timm, and AlexNet from torchvision, with their input normalisation."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import partial
from math import log
from typing import Any

import timm
import torch
import torchvision
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from timm.models.efficientnet import EfficientNetFeatures
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn

from leafspot._utils.serialisation import serialise_value
from leafspot.errors import LeafspotError, check_type
from leafspot.nn.depthwise import optimise_depthwise_convolutions
from leafspot.nn.folding import FoldedView
from leafspot.nn.statistics import BatchNorm, restore_fused_activations

_ANY_SIZE_OPTIONS: list[dict[str, Any]] = [
    {"dynamic_img_size": True, "dynamic_img_pad": True},  # ViT and its relatives
    {"strict_img_size": False},  # Swin
]
_EXTERNAL_SOURCES: dict[str, Any] = {
    "hf-hub": load_model_config_from_hf,
    "local-dir": load_model_config_from_path,
}
_PROBE_SHAPES = [(96, 128), (160, 96)]  # a detector's inputs are any multiples of 32

type Architectures = Mapping[str, dict[str, Any]]
_saved_architectures = ContextVar[Architectures | None]("saved_architectures", default=None)


def disable_downloads(architectures: Architectures) -> AbstractContextManager[Any]:
    """Return a context in which backbones are built without weights, from `architectures`."""
    return _saved_architectures.set(architectures)


class Normalise(nn.Module):
    """Normalises RGB images, uint8 or in [0, 1], into the channels-last memory format."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        # Row by row: a loop over three channels is too short for a CPU's vectors.
        pixels, max_value = images.permute(0, 2, 3, 1), 1 if images.is_floating_point() else 255
        shift, scale = (
            values.flatten().repeat(pixels.shape[2])
            for values in (-self.mean / self.std, 1 / (max_value * self.std))
        )
        rows = torch.addcmul(shift, pixels.flatten(2).to(scale.dtype), scale).contiguous()
        return rows.view(pixels.shape).permute(0, 3, 1, 2)


class FeatureBackbone(nn.Module):
    """Returns the feature map nearest to each of `strides`, or else the last `map_count`.

    With `strides` it must accept images of any size; otherwise squares of `image_size`. Its input
    is (B, 3, H, W), uint8 or float in [0, 1]. `patch_size` resamples the patch embedding of a
    vision transformer, and so sets its stride.

    Attributes:
        channels: The channel count of each feature map.
        input_size: `image_size`, or the side length that the weights were trained at.
        architectures: The config of a backbone from the Hub or a directory, to rebuild it offline.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool,
        strides: Sequence[int] = (),
        map_count: int = 1,
        image_size: int | None = None,
        patch_size: int | None = None,
    ) -> None:
        super().__init__()
        check_type(
            isinstance(name, str), name, 'the name of a timm model as backbone, like "resnet18"'
        )
        saved_architectures = _saved_architectures.get()
        pretrained = pretrained and saved_architectures is None
        architecture = (saved_architectures or {}).get(name) or _read_architecture(name)
        self.architectures = {name: architecture} if architecture else {}
        options = {"patch_size": patch_size} if patch_size else {}
        create_body = partial(_create_body, name, pretrained, architecture, **options)
        self.body, self._folded_view = create_body(), FoldedView()
        if isinstance(self.body, _AlexNetFeatures):
            channel_counts, feature_strides = [64, 192, 256], [4, 8, 16]
        else:
            channel_counts, feature_strides = (
                self.body.feature_info.channels(),
                self.body.feature_info.reduction(),
            )
        deepest_first = range(len(feature_strides) - 1, -1, -1)
        self.out_indices = [
            min(deepest_first, key=lambda i: abs(log(feature_strides[i] / s))) for s in strides
        ]
        self.out_indices = self.out_indices or list(range(len(feature_strides)))[-map_count:]
        self.input_size: int = image_size or self.body.pretrained_cfg["input_size"][-1]
        self.stem_map_count = min(
            sum(stride <= 4 for stride in feature_strides), max(self.out_indices) + 1
        )
        self.channels = [channel_counts[index] for index in self.out_indices]
        self._untrimmed: tuple[list[Any], list[int]] | None = None
        self.normalise = Normalise(*(self.body.pretrained_cfg[key] for key in ("mean", "std")))
        if saved_architectures is None:
            self._check_shapes(name, _PROBE_SHAPES if strides else [(self.input_size,) * 2])
        if (stage_count := max(self.out_indices) + 1) < len(feature_strides):
            # timm drops the later layers of most families. DDP would wait for those of the rest.
            self.body = create_body(out_indices=tuple(range(stage_count)))
            for parameter in set(self.parameters()) - self._find_upstream_parameters(stage_count):
                parameter.requires_grad_(False)
        optimise_depthwise_convolutions(self.body)

    def forward(self, images: Tensor) -> list[Tensor]:
        first_norm = next((m for m in self.body.modules() if isinstance(m, BatchNorm)), None)
        if first_norm and not isinstance(first_norm, nn.BatchNorm2d):  # it has been converted
            restore_fused_activations(self)
        may_fold = images.is_cpu and not torch.compiler.is_compiling()
        body = self._folded_view.get_view(self.body) if may_fold else self.body
        feature_maps = body(self.normalise(images))
        if getattr(self.body, "output_fmt", None) == "NHWC":
            feature_maps = [features.permute(0, 3, 1, 2) for features in feature_maps]
        return [feature_maps[index] for index in self.out_indices]

    def _check_shapes(self, name: str, shapes: Sequence[tuple[int, int]]) -> None:
        for height, width in shapes:
            try:
                with torch.no_grad():
                    feature_maps = self.eval()(torch.zeros(1, 3, height, width))
                actual_channels = [
                    features.shape[1] if features.ndim == 4 else None for features in feature_maps
                ]
                if actual_channels != self.channels:
                    raise ValueError(f"expected {self.channels} channels, not {actual_channels}")
            except (RuntimeError, AssertionError, ValueError, IndexError) as error:
                raise LeafspotError(
                    f"backbone={name!r} returns no feature maps for a {width} x {height} image "
                    f"({error}). A detector needs one that takes any size, such as a ResNet, "
                    "ConvNeXt, Swin or ViT. A classifier can keep the default image_size."
                ) from error
        self.train()

    def set_trimmed(self, is_trimmed: bool) -> None:
        """Keep only the first block beyond stride 16, or restore the others.

        They hold most of the weights, and are specific to ImageNet's classes.
        """
        if not isinstance(self.body, EfficientNetFeatures | MobileNetV3Features):
            raise LeafspotError("trim_backbone=True needs a MobileNet or EfficientNet backbone.")
        body, features = self.body, self.body.feature_info.get_dicts()
        self._untrimmed = self._untrimmed or (list(body.blocks), self.channels)
        stages, self.channels = self._untrimmed
        index = max(entry["stage"] for entry in features if entry["reduction"] <= 16)
        first_block = stages[index][0]
        if is_trimmed:
            placeholders = (nn.Identity() for _ in stages[index + 1 :])
            stages = [*stages[:index], nn.Sequential(first_block), *placeholders]
            *_, norm = (layer for layer in first_block.modules() if isinstance(layer, BatchNorm))
            self.channels = [
                norm.num_features if features[i]["reduction"] > 16 else features[i]["num_chs"]
                for i in self.out_indices
            ]
        else:  # outside the module tree, they missed any change of mode, device or freezing
            weight = next(first_block.parameters())
            for stage in stages[index:]:
                stage.to(weight).train(first_block.training).requires_grad_(weight.requires_grad)
        body.blocks = nn.Sequential(*stages)

    def freeze_stem(self) -> None:
        """Freeze the layers down to stride 4. They are generic, and the costliest to train."""
        for parameter in (
            self._find_upstream_parameters(self.stem_map_count) if self.stem_map_count else ()
        ):
            parameter.requires_grad_(False)

    def _find_upstream_parameters(self, map_count: int) -> set[nn.Parameter]:
        """Return the trainable parameters that the first `map_count` feature maps depend on."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        with torch.inference_mode(False), torch.enable_grad():
            probe = self.body.eval()(torch.zeros(1, 3, 96, 96))[map_count - 1].sum()
            gradients = torch.autograd.grad(probe, trainable, allow_unused=True)
        self.body.train()
        return {p for p, gradient in zip(trainable, gradients, strict=True) if gradient is not None}


class _AlexNetFeatures(nn.Module):
    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        weights = torchvision.models.AlexNet_Weights.DEFAULT
        layers = torchvision.models.alexnet(weights=weights if pretrained else None).features
        self.stages = nn.ModuleList([layers[:2], layers[2:5], layers[5:12]])
        preset = weights.transforms()
        self.pretrained_cfg = {
            "mean": preset.mean,
            "std": preset.std,
            "input_size": preset.crop_size,
        }

    def forward(self, features: Tensor) -> list[Tensor]:
        return [features := stage(features) for stage in self.stages]


def _read_architecture(name: str) -> dict[str, Any] | None:
    """Return the description of a backbone that timm's registry lacks."""
    source, location = timm.models.parse_model_name(name)
    if source not in _EXTERNAL_SOURCES:
        return None
    try:
        settings, registered_name, arguments = _EXTERNAL_SOURCES[source](location)
    except Exception as error:  # the Hub's HTTP client has a separate exception hierarchy
        raise LeafspotError(f"backbone={name!r}: its config cannot be read ({error}).") from error
    keys = ("input_size", "mean", "std", "fixed_input_size")
    settings = {key: settings[key] for key in keys if key in settings}
    return serialise_value({"name": registered_name, "settings": settings, "arguments": arguments})


def _create_body(
    name: str, pretrained: bool, architecture: dict[str, Any] | None, **options: Any
) -> Any:
    try:
        if name == "alexnet":
            return _AlexNetFeatures(pretrained)
        return _create_timm_model(name, pretrained, architecture, **options)
    except Exception as error:  # timm, the Hub's HTTP client and safetensors share no base class
        if not pretrained:
            raise LeafspotError(
                f"backbone={name!r} is not a timm model that returns feature maps ({error})."
            ) from error
        _create_body(name, False, architecture, **options)  # raises unless the weights are at fault
        raise LeafspotError(
            f"The pretrained weights of {name!r} are missing or damaged on this computer, and "
            f"could not be downloaded ({type(error).__name__}). Connect to the internet once, or "
            "copy the download cache (~/.cache/huggingface, or ~/.cache/torch for AlexNet) from a "
            "computer that has them. pretrained=False needs no download, but is far less accurate."
        ) from error


def _create_timm_model(
    name: str, pretrained: bool, architecture: dict[str, Any] | None, **settings: Any
) -> Any:
    """Create a timm model that accepts images of any size, if its family has that option."""
    create_model = partial(timm.create_model, name, pretrained, features_only=True, **settings)
    if architecture:
        name = architecture["name"]
    if architecture and not pretrained:
        settings |= {"pretrained_cfg": architecture["settings"]} | architecture["arguments"]
        create_model = partial(
            timm.models.model_entrypoint(name), False, features_only=True, **settings
        )
    has_fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    # timm warns that it has dropped the ImageNet classifier, which `features_only` requests.
    logger = logging.getLogger("timm.models._builder")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        for options in _ANY_SIZE_OPTIONS if has_fixed_size else ():
            with suppress(TypeError):
                return create_model(**options)
        return create_model()
    finally:
        logger.setLevel(level)
