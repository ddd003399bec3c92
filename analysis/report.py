"""A collection's classes as one self-contained HTML page."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter, minimum_filter

from dpyseg.analysis.pictures import colours
from dpyseg.preprocessing.images.enlarging import stretch

SIZE = 360, 300  # of a picture, which is shown at two thirds of that
LEAST_SHARE = 0.005  # of an image, for a class to be listed beside it
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 96em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em } h3 { margin: 1.2em 0 .4em } small { font-weight: normal; color: #555 }
a { color: inherit } p { max-width: 50em }
.swatch { display: inline-block; width: .85em; height: .85em; margin-right: .35em }
.swatch { border: 1px solid #0005; vertical-align: -.1em }
.row { display: flex; flex-wrap: wrap; gap: 10px } figure { margin: 0 }
.scenes { display: grid; gap: 16px }
.scenes { grid-template-columns: repeat(auto-fill, minmax(min(100%, 44em), 1fr)) }
.scene { display: flex; flex-wrap: wrap; gap: 6px; align-items: start }
img { display: block; max-width: 240px; max-height: 200px }
figcaption { max-width: 240px; font-size: 12px; color: #555; overflow-wrap: anywhere }
table { border-collapse: collapse } td, th { padding: .1em .6em; text-align: right }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere; max-width: 20em }
th { border-bottom: 1px solid #bbb } .scene table { font-size: 12px } .scene td { padding: 0 .4em }
.bar { width: 16em } .bar span { display: block; height: .8em }
"""


@dataclass(frozen=True, eq=False)
class ReportImage:
    """An image to show."""

    name: str
    rgb: np.ndarray
    ids: np.ndarray  #: (h, w)
    cover: Mapping[int, Sequence[float]]  #: by id, the share and its interval


@dataclass(frozen=True, eq=False)
class ReportClass:
    id: int
    name: str
    share: float  #: its mean share of an image
    images: int  #: how many images it occurs in
    typical: Iterable[ReportImage]


@dataclass(frozen=True, eq=False)
class Report:
    kind: str  #: "categories" or "classes"
    classes: list[ReportClass]
    gallery: Iterable[ReportImage]
    images: int
    errors: Iterable[str]
    #: By id, the colours that a person painted with.
    colours: Mapping[int, tuple[int, int, int]] = field(default_factory=dict)
    marked: int = 0  #: the number of images that have marks
    worth_marking: Iterable[ReportImage] = ()


def report(content: Report) -> str:
    palette = _palette(content)
    names = {own.id: _swatch(palette[own.id]) + escape(own.name) for own in content.classes}
    marked = f", {content.marked:,} of them marked" * bool(content.marked)
    parts = [f"<h1>{len(content.classes)} {content.kind} in {content.images:,} images{marked}</h1>"]
    parts += ["<h2>Cover</h2>", _cover(content.classes, names, palette)]
    if suggested := [_scene(shown, names, palette) for shown in content.worth_marking]:
        advice = "Marks on these would help the other images most. The first is the most useful."
        parts.append(f"<h2>Worth marking next</h2><p>{advice}</p>{_block('scenes', suggested)}")
    parts.append(
        "<h2>Typical regions</h2><p>Each is outlined, and what is not part of it is hatched.</p>"
    )
    for own in content.classes:
        lit = [_figure(s.name, _picked_out(s, own.id, palette[own.id])) for s in own.typical]
        title = f"{names[own.id]} <small>id {own.id}, {own.share:.1%} of the area</small>"
        parts.append(f'<h3 id="class-{own.id}">{title}</h3>{_block("row", lit)}')
    scenes = [_scene(shown, names, palette) for shown in content.gallery]
    intervals = "<p>Beside each are its shares, with 90% intervals.</p>"
    parts += [f"<h2>{len(scenes)} of the images</h2>{intervals}", _block("scenes", scenes)]
    if unread := "".join(f"<li>{escape(message)}</li>" for message in content.errors):
        parts.append(f"<h2>Not read</h2><ul>{unread}</ul>")
    head = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'
    head += f"\n<title>{content.kind.title()}</title>"
    head += '\n<meta name="viewport" content="width=device-width">'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</html>\n"])


def _palette(content: Report) -> np.ndarray:
    """(the largest id + 2, 3): the colour of each id, and last white, for no class."""
    palette = colours(np.arange(-1, max(own.id for own in content.classes) + 1))
    palette = np.roll(palette, -1, 0)
    for id_, colour in content.colours.items():
        palette[id_] = colour
    return palette


def _cover(classes: list[ReportClass], names: Mapping[int, str], palette: np.ndarray) -> str:
    largest, rows = max(own.share for own in classes), []
    for own in classes:
        bar = f"width: {own.share / largest:.1%}; background: {_css(palette[own.id])}"
        rows.append(
            f'<tr><td><a href="#class-{own.id}">{names[own.id]}</a><td>{own.id}<td>{own.images:,}'
            f'<td>{own.share:.1%}<td class="bar"><span style="{bar}"></span>'
        )
    return f"<table><tr><th>Name<th>Id<th>Images<th>Mean share<th>{''.join(rows)}</table>"


def _scene(shown: ReportImage, names: Mapping[int, str], palette: np.ndarray) -> str:
    """The original, its overlay, and its cover."""
    rgb, ids = _small(shown)
    tinted = (0.7 * rgb + 0.3 * palette[ids]).astype(np.uint8)
    edge = minimum_filter(ids, 5) != maximum_filter(ids, 5)
    tinted[edge | (ids < 0)] = palette[ids[edge | (ids < 0)]]
    rows = "".join(
        f"<tr><td>{names[id_]}<td>{share:.0%}<td><small>{100 * low:.0f}–{high:.0%}</small>"
        for id_, (share, low, high) in sorted(shown.cover.items(), key=lambda x: -x[1][0])
        if share >= LEAST_SHARE
    )
    return _block(
        "scene", [_figure(shown.name, rgb), _figure("", tinted), f"<table>{rows}</table>"]
    )


def _picked_out(shown: ReportImage, id_: int, colour: np.ndarray) -> np.ndarray:
    """One class in its true colours. Unlike paling or dimming, hatching shows on any ground."""
    rgb, ids = _small(shown)
    inside, stripes = ids == id_, np.indices(ids.shape).sum(0) % 10
    hatched = np.where(stripes[..., None] < 2, 0.3 * rgb + 110, 0.55 * rgb)
    picture = np.where(inside[..., None], rgb, hatched).astype(np.uint8)
    picture[maximum_filter(inside, 9) & ~inside] = 0
    picture[maximum_filter(inside, 7) & ~inside] = colour
    return picture


def _small(shown: ReportImage) -> tuple[np.ndarray, np.ndarray]:
    """Lines are drawn at the size that is shown, so that they are as thick in every picture."""
    image = Image.fromarray(shown.rgb)
    zoom = min(SIZE[0] / image.width, SIZE[1] / image.height)
    image = image.resize((max(round(zoom * image.width), 1), max(round(zoom * image.height), 1)))
    return np.asarray(image), stretch(shown.ids, (image.height, image.width))


def _css(colour: np.ndarray) -> str:
    return f"#{colour.tobytes().hex()}"


def _swatch(colour: np.ndarray) -> str:
    return f'<span class="swatch" style="background: {_css(colour)}"></span>'


def _block(kind: str, parts: Iterable[str]) -> str:
    return f'<div class="{kind}">{"".join(parts)}</div>'


def _figure(name: str, rgb: np.ndarray) -> str:
    Image.fromarray(rgb).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt=""><figcaption>{escape(name)}</figcaption></figure>'
