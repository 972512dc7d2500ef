"""Plots that are one journal column wide. Each `plot_` function draws on its last argument."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from leafspot._utils.text import escape_control_characters
from leafspot.images.drawing import find_font

FALSE_POSITIVE_ROW = "(false alarm)"

_FIGURE_INCHES = (3.5, 3.1)
_OKABE_ITO_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_PALETTE = [*_OKABE_ITO_COLOURS, "#882255", "#999933", "#999999", "#332288"]
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_INSIDE_LEGEND_ENTRIES, _MAX_INSIDE_LEGEND_CHARACTERS = 5, 28
_MAX_ANNOTATED_CLASSES = 40  # a larger confusion matrix has shading and no counts
_MAX_DPI, _MAX_PIXELS = 300, 16e6
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a class may have $ in its name
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": f"cycler(color={_OKABE_ITO_COLOURS})",
    "svg.fonttype": "none",  # so that a browser selects the fonts
}


def use_style(class_names: Iterable[str]) -> AbstractContextManager[None]:
    """Return a context with the plot style, and with fonts that cover `class_names`."""
    paths = dict.fromkeys(map(find_font, ["", *map(escape_control_characters, class_names)]))
    families = [font_manager.get_font(path).family_name for path in paths]
    return matplotlib.rc_context(_STYLE | {"font.family": families})  # type: ignore[arg-type]


class _JournalFigure(Figure):
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Embed TrueType fonts, since journals reject Type 3."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **{"bbox_inches": "tight", **kwargs})


def make_figure(plot: Callable[[Axes], None]) -> Figure:
    figure = _JournalFigure(_FIGURE_INCHES)
    plot(figure.add_subplot())
    return figure


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Encode `figure` at `_MAX_DPI`, or lower where a PNG would exceed `_MAX_PIXELS`."""
    buffer, dpi = io.BytesIO(), _MAX_DPI
    if file_format == "png":
        extent = figure.get_tightbbox()
        dpi = min(dpi, int((_MAX_PIXELS / (extent.width * extent.height)) ** 0.5))
    figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def plot_precision_recall(curves: Mapping[str, tuple[np.ndarray, np.ndarray]], axes: Axes) -> None:
    colours = _get_class_colours(len(curves))
    line_styles = _LINE_STYLES if len(curves) > len(_OKABE_ITO_COLOURS) else _LINE_STYLES[:1]
    for index, (recall, precision) in enumerate(curves.values()):
        axes.step(
            np.append(0, recall),
            np.append(precision[0], precision),
            color=colours[index],
            linestyle=line_styles[index % len(line_styles)],
            linewidth=1.2,
        )
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    _add_legend(list(curves), axes)


def plot_confusion(counts: Mapping[str, Mapping[str, int]], axes: Axes) -> None:
    """Shade each cell by its fraction of the true class, which false positives do not have."""
    matrix = np.array([list(row.values()) for row in counts.values()])
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    fractions[[name == FALSE_POSITIVE_ROW for name in counts]] = 0
    is_annotated = len(matrix) <= _MAX_ANNOTATED_CLASSES
    inches = max(_FIGURE_INCHES[1], (0.3 if is_annotated else 0.16) * len(matrix))
    axes.figure.set_size_inches(inches, inches)  # type: ignore[union-attr]
    # A polygon for each non-zero cell: `imshow` would resample to the figure's size, in floats.
    cells = np.argwhere(matrix)
    corners = cells[:, None, ::-1] + np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
    colours = matplotlib.colormaps["Blues"](0.15 + 0.85 * fractions[matrix > 0])
    axes.add_collection(PolyCollection(list(corners), facecolors=colours, linewidths=0))
    for row, column in cells.tolist() if is_annotated else ():
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=colour)
    columns = list(map(escape_control_characters, next(iter(counts.values()))))
    style: dict[str, Any] = {"rotation": 40} if is_annotated else {"rotation": 90, "va": "center"}
    axes.set_xticks(range(len(columns)), columns, ha="right", rotation_mode="anchor", **style)
    axes.set_yticks(range(len(counts)), map(escape_control_characters, counts))
    x_limits, y_limits = (-0.5, len(columns) - 0.5), (len(matrix) - 0.5, -0.5)
    axes.set(xlabel="Predicted", ylabel="True", xlim=x_limits, ylim=y_limits, aspect="equal")
    axes.spines[:].set_visible(True)


def plot_history(history: Sequence[Mapping[str, float]], axes: Axes) -> None:
    epochs, losses = np.arange(1, len(history) + 1), [row.get("train_loss") for row in history]
    lines = axes.plot(epochs, np.array(losses, float), marker=".", label="Training loss")
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    axes.locator_params("x", integer=True, nbins=10)
    for name, label in (("val_map_50", "mAP50"), ("val_balanced_accuracy", "balanced accuracy")):
        if any(name in row for row in history):
            twin_axes, values = axes.twinx(), [row.get(name, np.nan) for row in history]
            label = f"Validation {label}"
            lines += twin_axes.plot(epochs, values, marker=".", color=_PALETTE[1], label=label)
            twin_axes.set(ylabel=label, ylim=(0, 1.02))
            twin_axes.spines["right"].set_visible(True)
    axes.legend(handles=lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def plot_embeddings(
    vectors: np.ndarray, labels: np.ndarray, class_names: Sequence[str], axes: Axes
) -> None:
    """Plot the first two principal components of `vectors`, coloured by `labels`."""
    centred = vectors - vectors.mean(0)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    points, ratios = centred @ directions[:, :-3:-1], variances[:-3:-1] / (variances.sum() or 1)
    classes = np.unique(labels).tolist()
    for index, colour in enumerate(_get_class_colours(len(classes))):
        class_points = points[labels == classes[index]]
        axes.plot(*class_points.T, "os^Dv"[index % 5], color=colour, markersize=2.5, alpha=0.7)
    axes.set(xlabel=f"Component 1 ({ratios[0]:.0%})", ylabel=f"Component 2 ({ratios[-1]:.0%})")
    _add_legend([class_names[label] for label in classes], axes)


def plot_agreement(y_pred: np.ndarray, y_true: np.ndarray, axes: Axes) -> None:
    limits = (0, max(y_pred.max(), y_true.max(), 1) * 1.05)
    axes.plot(limits, limits, color="grey", linewidth=0.8)
    axes.scatter(y_true, y_pred, s=9, clip_on=False)
    axes.set(xlabel="True severity (%)", ylabel="Measured severity (%)")
    axes.set(xlim=limits, ylim=limits, aspect="equal")


def plot_bland_altman(y_pred: np.ndarray, y_true: np.ndarray, axes: Axes) -> None:
    errors = y_pred - y_true
    axes.scatter((y_pred + y_true) / 2, errors, s=9)
    deviation = errors.std(ddof=1) if len(errors) > 1 else 0
    limits = {"+1.96 SD": 1.96, "-1.96 SD": -1.96} if deviation else {}
    for name, z_score in {"Bias": 0, **limits}.items():
        y = errors.mean() + z_score * deviation
        axes.axhline(y, color="grey", linewidth=0.8, linestyle="--" if z_score else "-")
        axes.text(1.01, y, f"{name}\n{y:.2f}", transform=axes.get_yaxis_transform(), va="center")
    axes.set(xlabel="Mean of measured and true severity (%)", ylabel="Measured - true (points)")


def _add_legend(names: Sequence[str], axes: Axes) -> None:
    labels = list(map(escape_control_characters, names))
    is_short = max(map(len, names)) <= _MAX_INSIDE_LEGEND_CHARACTERS
    if is_short and len(names) <= _MAX_INSIDE_LEGEND_ENTRIES:
        axes.legend(axes.lines, labels, loc="best")
    else:
        column_count = int((len(names) / 20) ** 0.5) + 1
        axes.legend(axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1), ncols=column_count)


def _get_class_colours(count: int) -> list[Any]:
    """Return `count` distinct colours."""
    if count <= len(_PALETTE):
        return _PALETTE[:count]
    colour_map = matplotlib.colormaps["nipy_spectral"].resampled(2 * count)
    return list(colour_map(np.linspace(0, 0.92, count)))
