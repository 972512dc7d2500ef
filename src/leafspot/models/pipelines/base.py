"""The base class of models that are composed of other models, and its callback."""

from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.core.hooks import ModelHooks

from leafspot.images.fingerprints import Fingerprints, merge_fingerprints
from leafspot.models.base import BaseModel
from leafspot.results import Result


class Pipeline[R: Result](BaseModel[R]):
    """Its stages are the attributes in `stage_names`, and may be replaced at any time."""

    @property
    def fit_fingerprints(self) -> dict[str, Fingerprints]:  # type: ignore[override]
        """Fingerprints of the photos that any stage was fitted on, by split."""
        stages = [getattr(getattr(self, name), "fit_fingerprints", {}) for name in self.stage_names]
        return {
            split: merge_fingerprints(stage[split] for stage in stages if split in stage)
            for split in set().union(*stages)
        }

    def teardown(self, stage: str) -> None:
        for model in self.get_stage_models().values():
            model.teardown(stage)


class StageHooks(Callback):
    """Calls every hook of `stage`. Lightning itself calls only the outermost module's."""

    def __init__(self, pipeline: LightningModule, stage: LightningModule) -> None:
        self.pipeline, self.stage = pipeline, stage


def _make_hook(name: str) -> Callable[..., None]:
    def call_stage(self: StageHooks, trainer: Any, pl_module: Any, /, *args: Any) -> None:
        if pl_module is self.pipeline:  # an interrupted run leaves this callback in the Trainer
            getattr(self.stage, name)(*args)

    return call_stage


for _name in vars(Callback).keys() & vars(ModelHooks).keys():
    if _name.startswith("on_"):
        setattr(StageHooks, _name, _make_hook(_name))
