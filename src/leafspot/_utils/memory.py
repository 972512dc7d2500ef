"""Keep the C allocator from returning memory that the next photo needs again."""

import torch

_BLOCK_BYTES = 31 << 20  # just under the largest size that glibc's thresholds adapt to


def raise_trim_threshold() -> None:
    """Allocate and free one large block, without touching it.

    glibc keeps twice as much free memory as the largest block freed so far (see mallopt(3)).
    Below that, every photo's feature maps are mapped anew, at thousands of page faults.
    """
    torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
