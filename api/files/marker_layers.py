"""What one marker file or array holds: ids, colours, or either, as the other files will decide."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from torch import Tensor

from dpyseg.api.files.masks import LOSSY_FORMATS
from dpyseg.api.files.names import MAX_ID, Colour, hex_of
from dpyseg.api.files.strokes import (
    BLACK,
    WHITE,
    Strokes,
    colour_of,
    find_strokes,
    true_colours,
    word_of,
)
from dpyseg.preprocessing.images.decoding import decode_file, decode_image, open_image
from dpyseg.preprocessing.images.deep import SHALLOW_GREY_STEPS
from dpyseg.preprocessing.images.levels import unpremultiplied
from dpyseg.preprocessing.images.raster import ImageError, Raster, check_single

MarkerSource = str | os.PathLike | np.ndarray | Image.Image | Tensor

VISIBLE = 64  #: nobody paints on black with a darker grey, so such a value is an id
ON_TRANSPARENCY = "paint on a transparent layer"


class Layer(NamedTuple):
    """With both `ids` and `strokes`, it can be read either way."""

    ids: np.ndarray | None = None  #: (H, W) uint16
    strokes: Strokes | None = None
    palette: dict[int, Colour] | None = None  #: the colours of the ids that are used


def read_layer(marks: MarkerSource, named: Mapping[Colour, int]) -> Layer:
    """`named` has the ids that the names give to colours."""
    if isinstance(marks, Image.Image):
        return _from_image(marks, None, named)
    if not isinstance(marks, str | os.PathLike):
        return _from_array(marks, named)
    image = None
    with suppress(OSError, ValueError, SyntaxError):  # Pillow cannot open a TIFF of int64
        image = open_image(marks)
    if image is None:
        return _from_raster(decode_file(marks, as_ids=True), named)
    with image:
        return _from_image(image, Path(marks), named)


def used_ids(ids: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(ids[ids != 0])).tolist()


def _from_array(marks: np.ndarray | Tensor, named: Mapping[Colour, int]) -> Layer:
    if isinstance(marks, Tensor):
        tensor = marks.detach().cpu()
        if tensor.ndim == 3 and len(tensor) <= 4 < tensor.shape[2]:
            tensor = tensor.permute(1, 2, 0)
        marks = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    array = np.asarray(np.ma.filled(marks, 0))
    has_layout = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not has_layout or not array.size or array.dtype.kind not in "buif":
        raise ImageError(
            "expected (H, W) ids or (H, W, 3 or 4) colours, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if array.ndim == 2 or array.shape[2] == 1:
        return Layer(_exact_ids(array.reshape(array.shape[:2])))
    words = _packed(_bytes(array))
    return Layer(strokes=_strokes(words, _ground(words), named))


def _from_image(image: Image.Image, path: Path | None, named: Mapping[Colour, int]) -> Layer:
    if image.format in LOSSY_FORMATS or "jpeg" in str(image.info.get("compression")):
        kind = "JPEG" if image.format in ("MPO", "TIFF") else image.format
        raise ImageError(
            f"it is a {kind}, which does not keep marks exactly: "
            "save them as a PNG from the program that they were painted in"
        )
    if image.mode == "P":
        check_single(getattr(image, "n_frames", 1) if path else 1)
        return _from_palette(decode_image(image, as_ids=True).samples[..., 0], image, named)
    # Grey of under 8 bits is read as it is shown, so that a white ground is seen to be white.
    layout = str(image.tile[0].args) if path and isinstance(image, PngImageFile) else ""
    step = SHALLOW_GREY_STEPS.get("1" if image.mode == "1" else layout, 1)
    raster = decode_file(path, as_ids=step == 1) if path else decode_image(image, as_ids=True)
    layer = _from_raster(raster, named)
    return layer._replace(ids=layer.ids // step) if step > 1 and layer.ids is not None else layer


def _from_raster(raster: Raster, named: Mapping[Colour, int]) -> Layer:
    samples, known = raster.samples, raster.known
    bands = 3 if samples.shape[2] > 2 else 1
    colours, alpha = samples[..., :bands], samples[..., bands:]
    if raster.premultiplied:
        samples = np.dstack([unpremultiplied(colours, alpha, None), alpha])
    if samples.dtype != np.uint8:
        grey = colours[..., 0] if known is None else np.where(known, colours[..., 0], 0)
        is_opaque = not alpha.size or alpha.min() == alpha.max() > 0
        if is_opaque and (bands == 1 or (colours == colours[..., :1]).all()):
            if grey.dtype != np.uint16 or grey.max() <= MAX_ID:
                return Layer(_exact_ids(grey))
            if (grey % 257).any():  # or else it is an 8-bit picture that was saved with 16
                return Layer(_exact_ids(np.where(grey > MAX_ID, 0, grey) if grey.all() else grey))
        samples = _bytes(samples)
    if raster.inverted:
        samples = np.dstack([255 - samples[..., :1], samples[..., 1:]])
    if samples.shape[2] == 1 and known is None and samples.max() < VISIBLE:
        return Layer(samples[..., 0].astype(np.uint16))
    words = _packed(samples)
    layer = _from_words(words if known is None else words * known, named)
    is_grey_file = samples.shape[2] == 1 and layer.ids is not None and layer.strokes
    if is_grey_file and layer.strokes and all(ink.ground == BLACK for ink in layer.strokes.inks):
        return Layer(layer.ids)
    return layer


def _from_words(words: np.ndarray, named: Mapping[Colour, int]) -> Layer:
    """Greys are ids, unless one is black or they were painted on transparency."""
    ground = _ground(words)
    if ground is None:
        return Layer(strokes=find_strokes(words, None, named))
    values = words[words != word_of(ground)]
    if ((values ^ values >> 8) & 0xFFFF).any():
        return Layer(strokes=_strokes(words, ground, named))
    if ground == BLACK and (values & 255).max(initial=0) < VISIBLE:
        return Layer(words.astype(np.uint8).astype(np.uint16))
    strokes = find_strokes(words, ground, named)
    true = true_colours(strokes.inks)
    greys = [true[ink][0] for ink in strokes.inks]
    sure = {ink.colour for ink in strokes.inks if ink.exact}
    if 0 in greys and any(0 < colour[0] < VISIBLE // 4 for colour in sure):
        raise ImageError("it has ids beside both 0 and a ground of 255: make unmarked pixels 0")
    if 0 in greys:
        return Layer(strokes=strokes)
    if not sure.issuperset(true.values()):
        raise ImageError("its soft strokes are too thin to show their grey: use a hard brush")
    return Layer(strokes.painted(greys), strokes if min(greys, default=255) >= VISIBLE else None)


def _from_palette(indices: np.ndarray, image: Image.Image, named: Mapping[Colour, int]) -> Layer:
    swatches = image.crop((0, 0, 256, 1))  # which keeps the palette and its transparency
    swatches.putdata(range(256))
    table = _packed(np.asarray(swatches.convert("RGBA")))[0]
    words, marked = np.full(indices.shape, table[0]), indices != 0
    words[marked] = table[indices[marked]]  # which is quicker than looking up every pixel
    used = used_ids(indices)
    colours = {index: colour_of(table[index]) for index in used}
    opacity = table[used] >> 24
    shown = table[[0, *used]]
    shown = shown[shown > 0xFFFFFF]
    greys = (table & 255).astype(np.uint16) * (table > 0xFFFFFF)
    is_dark = all(max(c) == min(c) < VISIBLE for c in map(colour_of, shown))
    if is_dark and len(set(greys[[0, *used]])) > len(used):  # an optimiser gave grey ids a palette
        return Layer(greys[indices])
    first = colour_of(table[0]) if table[0] >> 24 else None
    ground = _ground(words)
    if ground is not None:
        has_no_ground = not {BLACK, WHITE} & set(colours.values())
        if (
            indices.all()
            and first in (None, BLACK, WHITE)
            and (words == word_of(WHITE)).mean() < 0.5
        ):
            ground = first  # every pixel is marked
        elif has_no_ground and np.count_nonzero(indices) < indices.size / 2:
            ground = first
    if ground != first:
        return _from_words(words, named)
    strokes = find_strokes(words, ground, {*named, *colours.values()} if ground else named)
    if strokes.soft or not all(opacity) or len(set(opacity)) > 1:
        return Layer(strokes=strokes)
    return Layer(indices.astype(np.uint16), strokes, colours)


def _strokes(words: np.ndarray, ground: Colour | None, named: Mapping[Colour, int]) -> Strokes:
    strokes = find_strokes(words, ground, named)
    if ground is not None and strokes.inks:
        areas = np.bincount(strokes.ink_of) / words.size
        largest = strokes.inks[areas.argmax()].colour
        if areas.max() > 0.75 and largest not in named:
            raise ImageError(
                f"{hex_of(largest)} fills most of it, and could be the ground or a class: "
                f"{ON_TRANSPARENCY}, or give that colour a name"
            )
        if named.get(ground) and areas.sum() < 1:
            raise ImageError(
                f"its ground is {hex_of(ground)}, which the names make a class: {ON_TRANSPARENCY}"
            )
    return strokes


def _ground(words: np.ndarray) -> Colour | None:
    """Black, white, or None for transparency."""
    if words.min() < word_of(BLACK):
        return None
    black, white = (np.count_nonzero(words == word_of(colour)) for colour in (BLACK, WHITE))
    if white <= black or white < words.size / 4:
        return BLACK
    if black > words.size / 4:
        raise ImageError(f"either black or white could be its unmarked ground: {ON_TRANSPARENCY}")
    return WHITE


def _exact_ids(array: np.ndarray) -> np.ndarray:
    least, most = array.min().item(), array.max().item()
    if np.isnan(most):
        raise ImageError("it has NaN: give 0 where there is no mark")
    if least < 0:
        raise ImageError(f"it has the negative value {least}: give 0 where there is no mark")
    if most > MAX_ID:
        raise ImageError(f"it has the value {most}, and ids go up to {MAX_ID}")
    ids = array.astype(np.uint16, order="C")
    if array.dtype.kind == "f" and (fractions := array[ids != array]).size:
        raise ImageError(f"it has the fraction {fractions[0]:g}, and ids are whole numbers")
    return ids


def _bytes(samples: np.ndarray) -> np.ndarray:
    if samples.dtype == np.uint8:
        return samples
    most = samples.max()
    white = 65535 if samples.dtype == np.uint16 and most > 255 else 255
    white = 1 if samples.dtype.kind in "bf" and most <= 1 else white
    if not 0 <= samples.min() <= most <= white:
        raise ImageError("its colours must run from 0 to 255, or from 0 to 1 as floats")
    return np.rint(samples * np.float32(255 / white)).astype(np.uint8)


def _packed(samples: np.ndarray) -> np.ndarray:
    """(H, W) words of RGBA, which compare and sort many times as fast as rows of four bytes."""
    if samples.shape[2] == 3:
        flat, words = np.ascontiguousarray(samples).ravel(), np.empty(samples.shape[:2], "<u4")
        # Each word runs into the next pixel, whose byte gives way to the alpha.
        overlapping = np.ndarray(words.size - 1, "<u4", flat, strides=(3,))
        np.bitwise_or(overlapping, word_of(BLACK), out=words.ravel()[:-1])
        words[-1, -1] = word_of(samples[-1, -1])
        return words
    if samples.shape[2] != 4:
        grid = samples[..., 0] if samples.shape[2] == 1 else samples
        samples = np.asarray(Image.fromarray(grid).convert("RGBA"))
    return np.ascontiguousarray(samples).view("<u4")[..., 0]
