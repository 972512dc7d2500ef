"""Self-contained HTML pages, whose templates extend `templates/base.html`."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image

from leafspot._utils.text import escape_control_characters


def render_page(template_name: str, title: str, **context: Any) -> str:
    """Render a template of `templates/`. Every interpolated value is escaped, unless `| safe`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(data_url=_make_data_url, printable=escape_control_characters)
    return environment.get_template(template_name).render(title=title, **context)


def _make_data_url(content: bytes | Image.Image) -> str:
    """Encode SVG bytes, or an image as JPEG."""
    if isinstance(content, bytes):
        return f"data:image/svg+xml;base64,{base64.b64encode(content).decode()}"
    content.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
