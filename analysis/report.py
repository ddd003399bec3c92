"""A collection's categories as one self-contained HTML page."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

import numpy as np
from PIL import Image

from dpyseg.analysis.pictures import colours, overlay

STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222 }
body { max-width: 75em; margin: 2em auto; padding: 0 1em }
h3 { margin: 1.2em 0 .4em } h3 small { font-weight: normal; color: #555 }
.swatch { display: inline-block; width: 1em; height: 1em; vertical-align: -.15em }
.row { display: flex; flex-wrap: wrap; gap: 8px } figure { margin: 0; width: 180px }
img { width: 180px; height: 150px; object-fit: contain; background: #f3f3f3 }
figcaption { font-size: 12px; color: #555; overflow-wrap: anywhere }
"""


@dataclass(frozen=True, eq=False)
class ReportImage:
    """An image to show, with its (h, w) categories."""

    name: str
    rgb: np.ndarray
    categories: np.ndarray


@dataclass(frozen=True, eq=False)
class Category:
    id: int
    share: float  #: its mean share of an image
    images: int  #: how many images it occurs in
    typical: Iterable[ReportImage]


def report(
    categories: list[Category], gallery: Iterable[ReportImage], images: int, errors: Iterable[str]
) -> str:
    parts = [f"<h1>{len(categories)} categories in {images:,} images</h1>"]
    for category in categories:
        red, green, blue = colours(np.array([category.id]))[0]
        parts.append(
            f'<h3><span class="swatch" style="background: rgb({red} {green} {blue})"></span> '
            f"Category {category.id} "
            f"<small>{category.share:.1%} of the area, in {category.images:,} images</small></h3>"
        )
        lit = ((s.name, _spotlight(s.rgb, s.categories == category.id)) for s in category.typical)
        parts.append(_row(_figure(*each) for each in lit))
    overlays = [_figure(shown.name, overlay(shown.rgb, shown.categories)) for shown in gallery]
    parts += [f"<h2>Overlays of {len(overlays)} of the images</h2>", _row(overlays)]
    unread = "".join(f"<li>{escape(message)}</li>" for message in errors)
    if unread:
        parts.append(f"<h2>Not read</h2><ul>{unread}</ul>")
    head = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Categories</title>'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</html>\n"])


def _spotlight(rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask[..., None], rgb, 215 + rgb.mean(-1, keepdims=True) / 8).astype(np.uint8)


def _row(figures: Iterable[str]) -> str:
    return f'<div class="row">{"".join(figures)}</div>'


def _figure(name: str, rgb: np.ndarray) -> str:
    image, jpeg = Image.fromarray(rgb), io.BytesIO()
    image.thumbnail((300, 250))
    image.save(jpeg, "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt=""><figcaption>{escape(name)}</figcaption></figure>'
