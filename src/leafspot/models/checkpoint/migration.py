"""Convert configs and state dicts of earlier formats to the current one."""

from collections.abc import Mapping
from typing import Any

from leafspot.errors import CheckpointError

FORMAT_VERSION = 2
_FORMAT_1_ATTRIBUTES = ("score_threshold", "unsure_below", "pixels_per_mm", "ignore")
_FORMAT_1_STATE_KEYS = {"seen": "fit_fingerprints", "learnt_threshold": "fitted_threshold"}
_FORMAT_1_PREFIXES = {
    "pyramid.": "neck.",
    "proposal_stage.": "rpn.",
    "region_stage.embed.": "roi_head.box_head.",
    "region_stage.refine.": "roi_head.bbox_pred.",
    "region_stage.": "roi_head.",
}


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of a model or of a stage in the current format."""
    if "foreign" in config:
        return {"external_class": config["foreign"]}
    if config["format"] > FORMAT_VERSION:
        raise CheckpointError(
            f"This model has format {config['format']}, of a newer leafspot. Upgrade to load it."
        )
    if config["format"] == FORMAT_VERSION:
        return dict(config)
    arguments = config["arguments"]
    state = {_FORMAT_1_STATE_KEYS.get(key, key): value for key, value in config["learnt"].items()}
    return {key: config[key] for key in ("class", "class_names", "arguments", "head")} | {
        "format": 2,
        "attributes": {name: state.pop(name) for name in _FORMAT_1_ATTRIBUTES if name in state},
        "settings": {k: arguments[k] for k in ("learning_rate", "weight_decay") if k in arguments},
        "hparams": {},
        "architectures": {},
        "stages": {
            name: stage and migrate_config(stage) for name, stage in config["stages"].items()
        },
        "fitted_state": state,
    }


def has_format_1_weights(weights: Mapping[str, Any], prefix: str) -> bool:
    """Return whether the detection model at `prefix` was saved in format 1."""
    return any(key.startswith(f"{prefix}proposal_stage.") for key in weights)


def migrate_weights(weights: dict[str, Any], prefix: str) -> None:
    """Rename, in place, the format-1 keys of the detection model at `prefix`."""
    if not has_format_1_weights(weights, prefix):
        return
    # A head that was assigned to a detector was stored beside the one in use.
    for key in [key for key in weights if key.startswith(f"{prefix}head.")]:
        del weights[key]
    for old, new in _FORMAT_1_PREFIXES.items():
        for key in [key for key in weights if key.startswith(prefix + old)]:
            weights[prefix + new + key.removeprefix(prefix + old)] = weights.pop(key)
