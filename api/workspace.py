"""The folder in which `discover` caches preprocessing and keeps its checkpoints.

Every file is named by a hash of all that it depends on, so none can be stale. One that cannot be
read is made again.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dpyseg.archive import (
    VERSION,
    Arrays,
    FormatError,
    nested,
    read_archive,
    scene_arrays,
    scene_from,
    tensors,
    under,
    write_archive,
)
from dpyseg.inference.categories import Shared
from dpyseg.inference.stochastic import Progress
from dpyseg.preprocessing import Data, Vocabulary, preprocess
from dpyseg.preprocessing.reading import ImageSource


class Item(NamedTuple):
    """An image of a collection."""

    name: str
    source: ImageSource
    digest: str


@cache
def _software(packages: tuple[str, ...]) -> str:
    """A hash of the code and weights on which a cached result depends."""
    folders = [Path(import_module(name).__file__ or "").parent for name in packages]
    files = [
        f for folder in folders for f in sorted(folder.iterdir()) if f.suffix in (".py", ".npz")
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def key_of(*parts: object, fitted: bool = False) -> str:
    """A hash of some settings and the preprocessing's code or, for a `fitted` result, all of it."""
    rest = ("dpyseg", "dpyseg.models", "dpyseg.guides", "dpyseg.inference") if fitted else ()
    software = _software(("dpyseg.preprocessing", *rest))
    return hashlib.sha256(repr((VERSION, software, parts)).encode()).hexdigest()[:32]


def cached(path: Path, make: Callable[[], dict[str, Any]]) -> Arrays:
    """The arrays in a file, which is first made if need be."""
    with suppress(FileNotFoundError, FormatError), read_archive(path) as (_, arrays):
        return arrays
    write_archive(path, {"kind": "cache"}, make())
    with read_archive(path) as (_, arrays):
        return arrays


@dataclass(frozen=True, eq=False)
class Scenes:
    """Preprocessed images, cached by content and settings."""

    folder: Path
    vocabulary: Vocabulary

    def __call__(self, item: Item) -> Data:
        def make() -> dict[str, Any]:
            return scene_arrays(preprocess(item.source, vocabulary=self.vocabulary)[0])

        path = self.folder / item.digest[:2] / f"{item.digest}.npz"
        return Data([scene_from(cached(path, make))], self.vocabulary)


def save_checkpoint(path: Path, progress: Progress) -> None:
    arrays = nested("regions", {str(index): table for index, table in progress.regions.items()})
    for name, factors in (("prior", progress.prior), ("shared", progress.shared)):
        arrays |= nested(name, {"words": factors.words, "sticks": factors.sticks})
    write_archive(
        path,
        {"kind": "checkpoint", "history": progress.history, "sizes": progress.prior.sizes},
        arrays,
    )


def load_checkpoint(path: Path) -> Progress | None:
    with suppress(FileNotFoundError, FormatError), read_archive(path) as (header, arrays):
        prior, shared = (
            Shared(**tensors(under(name, arrays)), sizes=tuple(header["sizes"]))
            for name in ("prior", "shared")
        )
        regions = {
            int(index): torch.from_numpy(table) for index, table in under("regions", arrays).items()
        }
        return Progress(prior, shared, regions, tuple(header["history"]))
    return None
