"""Tables for a terminal, a log file and a notebook, with users' text escaped."""

import html
import io
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from leafspot._utils.text import escape_control_characters

_MAX_UNFOLDED_WIDTH = 12  # characters


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


class Displayable:
    """A mixin that renders the non-empty tables of `iter_tables` in `print`, rich and Jupyter."""

    def iter_tables(self) -> Iterator[Table]:
        raise NotImplementedError

    def __rich_console__(self, *_: object) -> Iterator[Text | rich.table.Table]:
        for title, columns, rows in self._iter_nonempty_tables():
            table = rich.table.Table(box=box.SIMPLE_HEAD)
            for column, values in zip(columns, zip(*rows, strict=True), strict=True):
                is_text = all(isinstance(value, str) for value in values)
                # Without a minimum, rich narrows the columns of a wide table until they vanish.
                width = max(len(_format_cell(value)) for value in (column, *values))
                table.add_column(
                    Text(_format_cell(column)),
                    justify="left" if is_text else "right",
                    overflow="fold",
                    min_width=min(width, _MAX_UNFOLDED_WIDTH),
                )
            for row in rows:
                table.add_row(*(Text(_format_cell(value)) for value in row))
            yield from (Text(title, "bold"), table)

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=120, force_jupyter=False, color_system=None)
        console.print(self, crop=False)
        ascii_text = text.getvalue().replace("─", "-")  # a log file on Windows cannot encode it
        return "\n".join(line.rstrip() for line in ascii_text.splitlines())

    def _repr_html_(self) -> str:
        return "".join(
            f'<div><h4>{html.escape(title)}</h4><table class="tex2jax_ignore mathjax_ignore">'
            f"{_format_html_row('th', columns)}"
            f"{''.join(_format_html_row('td', row) for row in rows)}</table></div>"
            for title, columns, rows in self._iter_nonempty_tables()
        )

    def _iter_nonempty_tables(self) -> Iterator[Table]:
        return (table for table in self.iter_tables() if table.rows)


def _format_html_row(tag: str, values: Sequence[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(_format_cell(v))}</{tag}>' for v in values)}</tr>"


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.3f}"
    return escape_control_characters(value)
