"""The result of a leaf segmenter."""

from dataclasses import dataclass

import torch
from PIL import Image

from leafspot.images import drawing
from leafspot.images.decoding import load_pixels
from leafspot.results.base import NO_LEAF_MESSAGE, Result, Row, make_box_columns
from leafspot.structures import Leaf


@dataclass(eq=False, repr=False)
class Segmentation(Result):
    """The leaf in one photo. `plot` dims the background, and draws the leaf's box.

    Attributes:
        leaf: The box and compressed mask, or None if the photo has no leaf.

    Examples:
        >>> image = torch.ones(3, 48, 64)
        >>> image[:, 12:36, 16:48] = torch.tensor([0.3, 0.5, 0.2])[:, None, None]
        >>> (result,) = leafspot.ChanVeseSegmenter().predict(image)
        >>> result.box.tolist(), result.mask.shape, result.cut_out().size
        ([16.0, 12.0, 48.0, 36.0], torch.Size([48, 64]), (32, 24))
    """

    leaf: Leaf | None

    @property
    def leaf_found(self) -> bool:
        """Whether the photo has a leaf."""
        return self.leaf is not None

    @property
    def box(self) -> torch.Tensor | None:
        """Float (4,), `xyxy` in pixels of the full-size photo, or None without a leaf."""
        return self.leaf.box if self.leaf else None

    @property
    def mask(self) -> torch.Tensor:
        """Bool (H, W), decompressed on each access. If no segmenter ran, it fills the box."""
        return self.get_mask(self.size)

    def get_mask(self, size: tuple[int, int]) -> torch.Tensor:
        """Return `mask` for the photo resized to `size`, a (width, height)."""
        if self.leaf is None:
            return torch.zeros(size[::-1], dtype=torch.bool)
        return self.leaf.get_mask(size, self.size)

    def cut_out(self) -> Image.Image | None:
        """Return the crop of `box` at full resolution, black outside the leaf, or None."""
        if self.leaf is None:
            return None
        return Image.fromarray(self.leaf.get_masked_crop(*load_pixels(self.photo)))

    def rows(self) -> list[Row]:
        """Return one row, with `leaf_found` and the box."""
        return [{"leaf_found": self.leaf_found} | make_box_columns(self.box)]

    def _draw(self, image: Image.Image) -> Image.Image:
        if self.leaf is None:
            return drawing.draw_caption(image, NO_LEAF_MESSAGE)
        image = drawing.dim_background(image, self.get_mask(image.size))
        return drawing.draw_boxes(image, self.size, self.leaf.box[None])

    def __repr__(self) -> str:
        return f"Segmentation(path={self.path!r}, leaf_found={self.leaf_found})"
