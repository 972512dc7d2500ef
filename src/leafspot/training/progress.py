"""The progress of training, as a bar in a terminal or notebook, and as lines in a log file."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from rich.console import Console

from leafspot._utils.parallel import supports_progress_bars


def make_progress_bar() -> ProgressBar:
    return _TerminalProgress() if supports_progress_bars(Console()) else _LogProgress()


class _TerminalProgress(RichProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {k: v for k, v in super().get_metrics(trainer, pl_module).items() if k != "v_num"}

    def _get_train_description(self, current_epoch: int) -> str:
        return _format_epoch(self.trainer).ljust(len(self.validation_description))


class _LogProgress(ProgressBar):
    """Prints one line for each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._losses: list[Any] = []

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.is_enabled:
            print(*args, **kwargs)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._losses = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if "train_loss" in trainer.callback_metrics:
            self._losses.append(trainer.callback_metrics["train_loss"].clone())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        mean_loss = {"train_loss": sum(self._losses) / len(self._losses)} if self._losses else {}
        metrics = trainer.progress_bar_metrics | mean_loss
        entries = (f"{name} {value:.3f}" for name, value in metrics.items())
        self.print(f"{_format_epoch(trainer)}: {', '.join(entries)}", flush=True)


def _format_epoch(trainer: Trainer) -> str:
    """Lightning's own reads `Epoch 6/-2` when only time limits the run."""
    suffix = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
    return f"Epoch {trainer.current_epoch + 1}{suffix}"
