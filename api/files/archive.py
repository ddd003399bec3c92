"""The one file format: a zip of plain arrays and a JSON header. Reading it runs no code."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpyseg.api.files.damage import (
    FLOATS,
    INTEGERS,
    POSITIVE,
    Arrays,
    FormatError,
    require,
    require_taken,
    take,
    take_all,
)
from dpyseg.api.files.npz import read_npz, write_npz
from dpyseg.api.files.writing import atomically
from dpyseg.preprocessing import Graph, Scene

VERSION = 2
MOST_PIXELS = 2**32  # in a scene's input: far more than can be read


def write_archive(
    path: str | os.PathLike, header: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    plain = {
        name: np.asarray(x.detach().cpu() if isinstance(x, Tensor) else x)
        for name, x in arrays.items()
    }
    whole = {"format": "dpyseg", "version": VERSION, **header}
    text = json.dumps(whole | {"checksum": _checksum(whole, plain)})
    with atomically(Path(path)) as file:
        write_npz(file, {"header": np.frombuffer(text.encode(), np.uint8), **plain})


@contextmanager
def read_archive(path: str | os.PathLike) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """The header and the arrays. Whatever goes wrong in the block is taken for damage too."""
    content = Path(path).open("rb")  # noqa: SIM115 - a missing file is not a damaged one
    try:
        with content:
            arrays = read_npz(content)
        header = json.loads(take(arrays, "header", ["uint8"], [None]).tobytes())
        if header["version"] > VERSION:
            raise FormatError(
                f"{path} has format version {header['version']}, "
                f"and this dpyseg reads up to {VERSION}: upgrade it"
            )
        known = header["format"] == "dpyseg" and header["version"] in range(1, VERSION + 1)
        require(known, "unknown format")
        if "allow_pickle" in arrays:  # dpyseg 0.1 left this behind under NumPy 2.0 and 2.1
            take(arrays, "allow_pickle", ["bool"], [])
        if "checksum" in header:  # dpyseg 0.1 wrote none
            require(header.pop("checksum") == _checksum(header, arrays), "its checksum is wrong")
        yield header, arrays
    except Exception as error:
        if type(error) in (
            FormatError,
            MemoryError,
        ):  # sizes are limited, so memory really is short
            raise
        cause = str(error).partition("\n")[0] if isinstance(error, ValueError) else repr(error)
        raise FormatError(f"{path} is damaged, or was not saved by dpyseg: {cause}") from error


def _checksum(header: Mapping[str, Any], arrays: Arrays) -> int:
    """Of the whole. A zip has one for each entry, which cannot show that an entry is gone."""
    layout = [(name, x.dtype.str, x.shape) for name, x in arrays.items()]
    total = zlib.crc32(json.dumps([header, layout]).encode())
    for array in arrays.values():
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def nested(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The reverse of `nested`."""
    return take_all(dict(arrays), prefix)


def tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(value) for name, value in arrays.items()}


def scene_arrays(scene: Scene) -> dict[str, Any]:
    """A scene without its pixels."""
    graph = vars(scene.graph) | {"index": scene.graph.index.astype(np.uint16)}  # -1 wraps
    del graph["values"]  # only the graphs that kernels are given have any
    size = {"size": np.array(scene.size or scene.graph.index.shape)}
    size |= {} if scene.mask is None else {"mask": scene.mask}
    size |= {} if scene.visible is None else {"visible": scene.visible}
    tables = nested("counts", scene.counts) | nested("values", scene.values)
    return size | nested("graph", graph) | tables


def scene_from(arrays: Arrays) -> Scene:
    """The reverse of `scene_arrays`."""
    arrays = dict(arrays)
    height, width = take(arrays, "size", INTEGERS, [2], 1, 2**31).tolist()
    require(height * width <= MOST_PIXELS, f"an image has {height:,} by {width:,} pixels")
    mask = take(arrays, "mask", ["bool"], [height, width]) if "mask" in arrays else None
    require(mask is None or mask.any(), "a mask hides all of its image")
    graph = _graph_from(take_all(arrays, "graph"))
    counts = _tables_from(take_all(arrays, "counts"), len(graph), least=0)
    values = _tables_from(take_all(arrays, "values"), len(graph), least=-np.inf)
    visible = take(arrays, "visible", ["bool"], [len(graph)]) if "visible" in arrays else None
    require_taken(arrays)
    return Scene(graph, counts, (height, width), mask=mask, values=values, visible=visible)


def _tables_from(arrays: Arrays, rows: int, least: float) -> dict[str, Tensor]:
    return tensors({name: take(arrays, name, FLOATS, [rows, None], least) for name in list(arrays)})


def _graph_from(arrays: Arrays) -> Graph:
    numbers = FLOATS + INTEGERS
    areas = take(arrays, "areas", numbers, [None], 1)
    shifted = take(arrays, "index", ["uint16"], [None, None]) + np.uint16(1)
    require(np.array_equal(np.bincount(shifted.ravel())[1:], areas), "a graph's areas are wrong")
    centres = take(arrays, "centres", FLOATS, [len(areas), 2], 0)
    edges = take(arrays, "edges", INTEGERS, [None, 2], 0, len(areas) - 1)
    lengths = take(arrays, "lengths", numbers, [len(edges)], POSITIVE)
    contours = take(arrays, "contours", numbers, [len(edges)], 0, 1 + 1e-6)
    require_taken(arrays)
    return Graph(shifted.astype(np.int32) - 1, areas, centres, edges, lengths, contours)
