from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor, ImageDraw
from skimage.color import rgb2lab

from leafspot import Detections, Diagnosis
from leafspot.images.drawing import get_label_colour


@pytest.fixture
def drawn_lines(monkeypatch):
    """The text and bounding box of each line that is drawn."""
    lines, draw_text = [], ImageDraw.ImageDraw.text

    def record_text(draw, position, text, fill, **options):
        lines.append((text, draw.textbbox(position, text, **options)))
        draw_text(draw, position, text, fill, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    return lines


def assert_text_is_unclipped(lines, expected, size):
    assert "".join(text for text, _ in lines).replace(" ", "") == expected.replace(" ", "")
    boxes = np.array([box for _, box in lines])
    assert (boxes >= 0).all() and (boxes[:, 2:] <= size).all()


def test_label_colours_are_distinct():
    assert len(set(map(get_label_colour, range(1000)))) == 1000
    lab = rgb2lab(
        np.array([ImageColor.getrgb(get_label_colour(label)) for label in range(20)]) / 255
    )
    assert min(np.linalg.norm(a - b) for a, b in combinations(lab, 2)) > 20


@pytest.mark.parametrize("size", [(64, 48), (256, 256), (200, 1280), (1280, 100)])
def test_long_caption_is_not_clipped(drawn_lines, size):
    name = "Corn_(maize)___Cercospora_leaf_spot Gray_leaf_spot"
    Diagnosis(Image.new("RGB", size), size, [name], {name: 0.4}, unsure=True).plot()
    assert_text_is_unclipped(drawn_lines, f"{name} 40%, unsure", size)


def test_legend_of_many_classes_is_not_clipped(drawn_lines):
    names, size = [f"disease {index}" for index in range(30)], (416, 416)
    boxes = torch.tensor([[1.0, 1, 9, 9]] * 30)
    Detections(Image.new("RGB", size), size, names, boxes, torch.ones(30), torch.arange(30)).plot()
    assert_text_is_unclipped(drawn_lines, "".join(f"{name}: 1" for name in names), size)
