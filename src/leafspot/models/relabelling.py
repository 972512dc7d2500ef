"""Change a model's classes or its head. `model` is a `TrainableModel` throughout."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from leafspot._utils.arguments import get_changed_attributes, set_attributes
from leafspot._utils.text import normalise_name
from leafspot.errors import CheckpointError, LeafspotError
from leafspot.models.checkpoint.config import describe_head, make_head_factory
from leafspot.nn.heads import ClassHead

_BUILT_IN_SUBMODULES = ("backbone", "context", "embedding", "head", "neck", "rpn", "roi_head")


def match_labels(new_names: Sequence[str], old_names: Sequence[str]) -> dict[int, int]:
    """Return the old label of each new label whose class is in both lists."""
    old_labels = {normalise_name(name): label for label, name in enumerate(old_names)}
    keys = enumerate(map(normalise_name, new_names))
    return {label: old_labels[key] for label, key in keys if key in old_labels}


def check_class_order(new_names: Sequence[str], old_names: Sequence[str]) -> None:
    if any(new != old for new, old in match_labels(new_names, old_names).items()):
        raise CheckpointError(
            f"The class_names {list(new_names)} and {list(old_names)} share names in another "
            "order. Load the model with its own classes, then call with_classes."
        )


def reorder_or_rename_classes(model: Any, class_names: list[str]) -> Any:
    if len(class_names) != len(model.class_names):
        raise CheckpointError(
            f"class_names has {len(class_names)} names, but the model has {model.class_names}. "
            "Load it with its own classes, then call with_classes."
        )
    if len(match_labels(class_names, model.class_names)) == len(class_names):
        return model.with_classes(class_names)
    check_class_order(class_names, model.class_names)
    model.class_names = class_names
    return model


def assign_head(model: Any, head: object) -> None:
    if not model.head_path:
        raise LeafspotError(f"A {type(model).__name__} has no head to replace.")
    if not isinstance(head, ClassHead):
        raise TypeError(f"head must be a ClassHead instance, not a {type(head).__name__}.")
    if head.num_classes != len(model.class_names):
        raise LeafspotError(
            f"The head has num_classes={head.num_classes}, but the model has "
            f"{len(model.class_names)} class_names. To change the classes, use with_classes."
        )
    model.get_submodule(model.head_path.rpartition(".")[0]).add_module("head", head)


def relabel_model(model: Any, class_names: list[str]) -> None:
    """Give `model` a head for `class_names`, in place, keeping the weights of shared classes."""
    old_names = model.class_names
    for key, tensor in model.state_dict().items():
        if key.partition(".")[0] not in _BUILT_IN_SUBMODULES and len(old_names) in tensor.shape:
            raise LeafspotError(f"{key} seems to run over the classes; only a head can be mapped.")
    for arguments in (model._arguments, model.hparams):
        if arguments.get("class_names") == old_names:
            arguments["class_names"] = list(class_names)
    model.class_names = class_names
    head = resize_head(model.head, len(class_names), match_labels(class_names, old_names))
    model.head = head.to(model.device)


def resize_head[H: ClassHead](head: H, class_count: int, old_labels: Mapping[int, int]) -> H:
    """Return a new head. `old_labels` maps each label that keeps its weights to the one it had."""
    if any(new != old for new, old in old_labels.items()):
        for name, value in head._arguments.items():
            values = value.get("__tensor__") if isinstance(value, dict) else value
            if isinstance(values, list) and len(values) == head.num_classes:
                raise LeafspotError(
                    f"The head's {name} seems to have an entry for each class, in their present "
                    "order. Keep that order, and add new classes at the end."
                )
    build_head = make_head_factory(describe_head(head), type(head))
    resized_head, larger_head = (build_head(head.in_features, class_count + n) for n in (0, 1))
    set_attributes(resized_head, get_changed_attributes(head))
    new_indices, old_indices = torch.tensor(list(old_labels.items())).long().reshape(-1, 2).T
    old_state, larger_state = head.state_dict(), larger_head.state_dict()
    for key, new in resized_head.state_dict().items():
        # An axis is indexed by class if it grows with their number.
        axes = [
            axis for axis, size in enumerate(new.shape) if size != larger_state[key].shape[axis]
        ]
        if old_labels and any(new.shape[axis] != class_count for axis in axes):
            raise LeafspotError(
                f"The head's {key} has the shape {tuple(new.shape)} for {class_count} classes, so "
                "its entries cannot be matched to classes. Give the classes an axis of their own."
            )
        old, indices = old_state[key].to(new), [torch.arange(size) for size in new.shape]
        for axis in axes:
            old, indices[axis] = old.index_select(axis, old_indices), new_indices
        new[torch.meshgrid(indices, indexing="ij") if axes else ...] = old
    return cast("H", resized_head.train(head.training))
