"""Single-file HTML pages."""

import base64
import io
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

_PAGES = Environment(
    loader=PackageLoader("trojbench.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **context: Any) -> str:
    return _PAGES.get_template(template).render(**context)


def data_uri(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def png(image: "Tensor") -> bytes:
    """One C x H x W image, as uint8."""
    buffer = io.BytesIO()
    Image.fromarray(image.cpu().permute(1, 2, 0).squeeze(2).contiguous().numpy()).save(buffer, "PNG")
    return buffer.getvalue()


def image_uri(image: "Tensor") -> str:
    return data_uri(png(image))


def figure_png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return buffer.getvalue()
