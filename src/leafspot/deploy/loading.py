"""Loading a saved model of any class and file format."""

import os
from pathlib import Path
from typing import Any

from leafspot.errors import LeafspotError
from leafspot.models.base import BaseModel
from leafspot.training.callbacks import find_best_checkpoint


def load_model(path: str | os.PathLike[str], **overrides: Any) -> Any:
    """Load a model of whichever class was saved.

    Args:
        path: A checkpoint, a run's log directory (for its best checkpoint), a directory from
            `save_pretrained`, or an `.onnx` file.
        **overrides: As for `load_from_checkpoint`. An ONNX file takes none.

    Returns:
        The torch model or, from an ONNX file, an `OnnxDetector` or `OnnxClassifier`.

    Raises:
        CheckpointError: If `path` holds no valid leafspot model.

    Examples:
        >>> detector.save("model.ckpt")
        >>> leafspot.load_model("model.ckpt", score_threshold=0.9).score_threshold
        0.9
    """
    path = Path(path).expanduser()
    if path.suffix.lower() == ".onnx":
        from leafspot.deploy.onnx.runtime import load_onnx

        if overrides:
            raise LeafspotError(f"{path}: an ONNX file takes no overrides, but got {overrides}.")
        return load_onnx(path)
    path = find_best_checkpoint(path / "checkpoints")[1] or find_best_checkpoint(path)[1] or path
    load = BaseModel.from_pretrained if path.is_dir() else BaseModel.load_from_checkpoint
    return load(path, **overrides)
