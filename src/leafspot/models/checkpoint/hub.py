"""Read and write a model in the Hugging Face Hub's directory layout."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import safetensors.torch
import torch
from torch import Tensor

from leafspot._utils.files import get_committed_path, write_files_atomically
from leafspot._utils.text import escape_control_characters
from leafspot.errors import CheckpointError

_CONFIG_NAME, _WEIGHTS_NAME, _CARD_NAME = "config.json", "model.safetensors", "README.md"
_CHECKSUM_KEY = "crc32"
_CARD_TEMPLATE = """---
{{ card_data }}
---

# {{ name }}

A leafspot model for plant leaves.

```python
import leafspot

model = leafspot.{{ loader_name }}.from_pretrained("this repository's name, or its directory")
results = model.predict("photos/")
```

## Classes

{% for line in classes %}    {{ line }}
{% endfor %}
## Data and limits

Say here which crop, cameras and conditions the photos came from, and what the model scored.
"""


def write_directory(
    directory: Path, config: Mapping[str, Any], weights: dict[str, Tensor], loader_name: str
) -> None:
    """Write the three files atomically. An existing model card is kept."""
    # Copies, as safetensors refuses tensors that share memory or are laid out channels-last.
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in weights.items()
    }
    metadata = {"format": "pt", _CHECKSUM_KEY: _compute_checksum(tensors)}
    with write_files_atomically(directory) as staging_directory:
        (staging_directory / _WEIGHTS_NAME).write_bytes(safetensors.torch.save(tensors, metadata))
        (staging_directory / _CONFIG_NAME).write_text(json.dumps(config, indent=2), "utf-8")
        if not (directory / _CARD_NAME).exists():
            hub.ModelCard.from_template(
                hub.ModelCardData(library_name="leafspot", tags=["plant-disease", "agriculture"]),
                template_str=_CARD_TEMPLATE,
                name=config["class"].rpartition(":")[2],
                loader_name=loader_name,
                classes=list(map(escape_control_characters, config["class_names"])),
            ).save(staging_directory / _CARD_NAME)


def read_directory(source: str | os.PathLike[str], revision: str | None) -> dict[str, Any]:
    """Return a checkpoint. A string that names no directory is a repository on the Hub."""
    directory = Path(source).expanduser()
    is_repository = isinstance(source, str) and source.count("/") == 1 and source[0] != "."
    try:
        if is_repository and not directory.exists():
            names = [_CONFIG_NAME, _WEIGHTS_NAME]
            directory = Path(
                hub.snapshot_download(str(source), revision=revision, allow_patterns=names)
            )
        config = json.loads(get_committed_path(directory, _CONFIG_NAME).read_bytes())
        if not {"format", "class_names", "stages"} <= config.keys():
            raise ValueError(f"{_CONFIG_NAME} is another library's")
        with safetensors.safe_open(get_committed_path(directory, _WEIGHTS_NAME), "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
        if checksum not in (None, _compute_checksum(tensors)):
            raise ValueError(f"wrong checksum of {_WEIGHTS_NAME}")
    except Exception as error:  # the Hub's HTTP client and safetensors share no base class
        raise CheckpointError(
            f"{source}: this is not a leafspot model, or cannot be read whole ({error})."
        ) from error
    return {"leafspot": config, "state_dict": tensors}


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy(), checksum)
    return f"{checksum:08x}"
