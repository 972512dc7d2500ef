"""The checkpoint callbacks of `make_trainer`. Their class names key their state in checkpoints."""

import hashlib
import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities import apply_to_collection
from torch import Tensor

from leafspot._utils.files import write_atomically
from leafspot.models.checkpoint.files import read_checkpoint
from leafspot.models.fitting import (
    MIN_VALIDATION_PHOTOS,
    has_fitted_another_model,
    reject_reused_trainer,
)

_MAX_SCORE_DROP = 0.25  # as a fraction: beside a low score, a collapse could lie within tolerance


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes to the temporary directory, and then copies if that is on another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with write_atomically(path) as temporary_path:
            torch.save(checkpoint, temporary_path)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(path, map_location, weights_only is not False)


class _ResumableCheckpoint(ModelCheckpoint):
    """Keeps its state when a resumed run logs to a new directory, where Lightning resets it."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _AtomicCheckpointIO()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if Path(state_dict["best_model_path"]).is_file():
            super().load_state_dict(state_dict | {"dirpath": self.dirpath})


class LastWeights(_ResumableCheckpoint):
    """Keeps `last.ckpt`. Lightning's `save_last` would write only when the best improves."""

    def __init__(self) -> None:
        super().__init__(filename="last", save_on_train_epoch_end=True)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """For `ckpt_path="last"`. Each run logs to a new version, so look in the earlier ones."""
        log_directory = Path(trainer.log_dir or ".")
        is_versioned = log_directory.name.startswith("version_")
        paths = (
            log_directory.parent.glob("version_*/checkpoints/last*.ckpt") if is_versioned else ()
        )
        return super()._find_last_checkpoints(trainer) | set(map(str, paths))


class BestWeights(_ResumableCheckpoint):
    """Keeps `best.ckpt` by `val_score`, and restores it in the model when `fit` ends.

    Later weights count as better unless they score below the highest score by more than the
    `validation_tolerance` that a model logs. With under 10 validation photos they always do.
    """

    def __init__(self) -> None:
        super().__init__(filename="best", monitor="val_score", mode="max")
        self._validation_key = ""  # of the data that the best score was measured on
        self._highest_score = -math.inf
        self._batch_digests: list[bytes] | None = None  # of this run's first validation

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_trainer_reused = has_fitted_another_model(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reject_reused_trainer(trainer, self._is_trainer_reused)  # for a module of any class

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "validation_key": self._validation_key,
            "highest_score": self._highest_score,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._validation_key = state_dict.get("validation_key", "")
        self._highest_score = state_dict.get("highest_score", float(self.best_model_score or 0))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._batch_digests = []
        self._reserve_path(trainer)

    def _reserve_path(self, trainer: Trainer) -> None:
        """Use the directory's next version, and copy a resumed run's best checkpoint there."""
        directory = str(self.dirpath)
        version, latest_path = trainer.strategy.broadcast(find_best_checkpoint(Path(directory)))
        if "://" in directory or latest_path == Path(self.best_model_path):
            return
        self.filename = f"best-v{version + 1}" if latest_path else "best"
        if self.best_model_path and self.best_model_score is not None:
            path = self.format_checkpoint_name({})
            if trainer.is_global_zero:
                with write_atomically(path) as temporary_path:
                    shutil.copyfile(self.best_model_path, temporary_path)
            self._set_best_checkpoint(path, self.best_model_score)

    def _set_best_checkpoint(self, path: str, score: Tensor) -> None:
        self.best_model_path = self.kth_best_model_path = path
        self.best_model_score = self.kth_value = score
        self.best_k_models = {path: score}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self._batch_digests is not None and trainer.state.fn == "fit":
            apply_to_collection(batch, Tensor, self._hash_tensor)

    def _hash_tensor(self, tensor: Tensor) -> None:
        assert self._batch_digests is not None
        self._batch_digests.append(hashlib.sha256(tensor.float().cpu().numpy().tobytes()).digest())

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Tensor]:
        candidates = super()._monitor_candidates(trainer)
        is_comparable = candidates.get("validation_photo_count", math.inf) >= MIN_VALIDATION_PHOTOS
        if self._batch_digests is not None:
            digest = hashlib.sha256(b"".join(self._batch_digests)).hexdigest()
            key, self._batch_digests = trainer.strategy.broadcast(digest), None
            is_comparable, self._validation_key = is_comparable and key == self._validation_key, key
        score = float(candidates.get("val_score", -math.inf))
        is_comparable = is_comparable and "val_score" in candidates
        self._highest_score = max(self._highest_score, score) if is_comparable else score
        tolerance = float(candidates.get("validation_tolerance", -math.inf))
        is_tied = self._highest_score - score < min(
            tolerance, _MAX_SCORE_DROP * self._highest_score
        )
        if self.best_model_path and (is_tied or not is_comparable):
            # Any score then exceeds the best, so the latest weights are saved.
            self._set_best_checkpoint(self.best_model_path, torch.tensor(-math.inf))
        return {"val_score": torch.tensor(0.0)} | candidates

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.best_model_path:
            return
        self._reserve_path(trainer)  # a resumed run may have had no step left
        checkpoint = None
        if trainer.is_global_zero:  # other nodes may not see its disk
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(
                self.best_model_path, "cpu", weights_only=True
            )
            checkpoint["optimizer_states"] = []
        checkpoint = trainer.strategy.broadcast(checkpoint)
        assert checkpoint
        pl_module.on_load_checkpoint(checkpoint)
        pl_module.load_state_dict(checkpoint["state_dict"])
        if not Path(self.best_model_path).is_relative_to(tempfile.gettempdir()):
            rank_zero_info(f"The model is saved in {self.best_model_path}")


def find_best_checkpoint(directory: Path) -> tuple[int, Path | None]:
    """Return the version and path of the latest run's best checkpoint in a shared directory."""
    versions = [
        (int(match[1] or 0), path)
        for path in directory.glob("best*.ckpt")
        if (match := re.fullmatch(r"best(?:-v(\d+))?", path.stem))
    ]
    return max(versions, default=(0, None))
