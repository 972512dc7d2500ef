"""Read checkpoint files."""

import os
import zipfile
from contextlib import nullcontext
from typing import IO, Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

from leafspot.errors import CheckpointError


def read_checkpoint(
    source: str | os.PathLike[str] | IO[bytes], map_location: Any = "cpu", weights_only: bool = True
) -> dict[str, Any]:
    """Return a checkpoint whose checksums are right. `torch.load` does not verify them."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    with get_filesystem(name).open(name, "rb") if name else nullcontext[Any](source) as file:
        position = file.tell()
        try:
            if member := zipfile.ZipFile(file).testzip():
                raise ValueError(f"wrong checksum of {member}")
            file.seek(position)
            return torch.load(file, map_location, weights_only=weights_only)
        except Exception as error:  # damaged bytes raise nearly any type
            raise CheckpointError(
                f"{source}: this file is damaged, or is not a leafspot checkpoint ({error})."
            ) from error
