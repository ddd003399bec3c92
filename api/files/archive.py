"""The one file format: a zip of plain arrays and a JSON header. Reading it runs no code."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from dpyseg.api.files.writing import atomically
from dpyseg.preprocessing import Graph, Scene

VERSION = 1
_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, OSError)

Arrays = dict[str, np.ndarray]


class FormatError(ValueError):
    """A file that is damaged, is not dpyseg's, or comes from a newer version."""


def write_archive(
    path: str | os.PathLike, header: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    text = json.dumps({"format": "dpyseg", "version": VERSION, **header})
    plain = {name: x.cpu().numpy() if isinstance(x, Tensor) else x for name, x in arrays.items()}
    with atomically(Path(path)) as file:
        encoded = np.frombuffer(text.encode(), np.uint8)
        np.savez_compressed(file, allow_pickle=False, header=encoded, **plain)


@contextmanager
def read_archive(path: str | os.PathLike) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """The header and the arrays. Whatever the block finds missing or misshapen is damage too."""
    content = Path(path).open("rb")  # noqa: SIM115 - a missing file is not a damaged one
    try:
        with content, np.load(content, allow_pickle=False) as file:
            arrays = dict(file)
        header = json.loads(arrays.pop("header").tobytes())
        if header["version"] > VERSION:
            raise FormatError(
                f"{path} has format version {header['version']}, "
                f"and this dpyseg reads up to {VERSION}: upgrade it"
            )
        yield header, arrays
    except FormatError:
        raise
    except (*_ZIP_ERRORS, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is damaged, or was not saved by dpyseg") from error


def nested(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The reverse of `nested`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(value) for name, value in arrays.items()}


def scene_arrays(scene: Scene) -> dict[str, Any]:
    """A scene without its pixels."""
    graph = vars(scene.graph) | {"index": scene.graph.index.astype(np.uint16)}  # -1 wraps
    size = {"size": np.array(scene.size or scene.graph.index.shape)}
    size |= {} if scene.mask is None else {"mask": scene.mask}
    return size | nested("graph", graph) | nested("counts", scene.counts)


def scene_from(arrays: Arrays) -> Scene:
    graph = under("graph", arrays)
    graph["index"] = (graph["index"] + np.uint16(1)).astype(np.int32) - 1
    height, width = arrays["size"].tolist()
    counts = tensors(under("counts", arrays))
    return Scene(Graph(**graph), counts, (height, width), mask=arrays.get("mask"))
