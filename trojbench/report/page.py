"""Single-file HTML pages."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from trojbench.toolkit.pictures import png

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


def image_uri(image: Tensor) -> str:
    return data_uri(png(image))
