"""The folder in which `discover` caches preprocessing and keeps its checkpoints.

Every file is named by a hash of all that it depends on, so none can be stale. One that cannot be
read is made again.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dpyseg.api.files.archive import (
    nested,
    read_archive,
    scene_arrays,
    scene_from,
    tensors,
    under,
    write_archive,
)
from dpyseg.api.files.damage import Arrays, FormatError
from dpyseg.api.files.hashes import unchanged
from dpyseg.api.files.saved_categories import shared_arrays, shared_from
from dpyseg.inference.minibatch.global_step import TrainingState
from dpyseg.models.likelihoods.base import Blocks
from dpyseg.preprocessing import Data, Vocabulary, preprocess
from dpyseg.preprocessing.images.reading import ImageSource


class NamedImage(NamedTuple):
    """An image of a collection."""

    name: str
    source: ImageSource
    digest: str = ""
    assignments: str = ""  #: in hexadecimal, its superpixels' categories, if a run has found them
    markers: Any = None  #: for `teach`, the file or array of its marks, if it has any
    markers_digest: str = ""


def cached(path: Path, make: Callable[[], dict[str, Any]]) -> Arrays:
    """The arrays in a file, which is first made if need be."""
    with suppress(FileNotFoundError, FormatError), read_archive(path) as (_, arrays):
        return arrays
    write_archive(path, {"kind": "cache"}, make())
    with read_archive(path) as (_, arrays):
        return arrays


@dataclass(frozen=True, eq=False)
class SceneCache:
    """Preprocessed images, cached by content and settings."""

    folder: Path
    vocabulary: Vocabulary

    def __call__(self, item: NamedImage) -> Data:
        def make() -> dict[str, Any]:
            with unchanged(item.source, item.digest):
                return scene_arrays(preprocess(item.source, vocabulary=self.vocabulary)[0])

        path = self.folder / item.digest[:2] / f"{item.digest}.npz"
        return Data([scene_from(cached(path, make))], self.vocabulary)


def save_checkpoint(path: Path, progress: TrainingState) -> None:
    arrays = nested("regions", {str(index): table for index, table in progress.regions.items()})
    for name, factors in (("prior", progress.prior), ("shared", progress.shared)):
        arrays |= nested(name, shared_arrays(factors))
    write_archive(path, {"kind": "checkpoint", "history": progress.history}, arrays)


def load_checkpoint(path: Path, blocks: Blocks, categories: int) -> TrainingState | None:
    with suppress(FileNotFoundError, FormatError), read_archive(path) as (header, arrays):
        prior, shared = (
            shared_from(under(name, arrays), blocks, categories) for name in ("prior", "shared")
        )
        regions = {int(index): x for index, x in tensors(under("regions", arrays)).items()}
        return TrainingState(prior, shared, regions, tuple(header["history"]))
    return None
