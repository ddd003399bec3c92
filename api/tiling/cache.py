"""The finished tiles of a scene on disk, so that a killed run resumes.

Their folder is named by a hash of all that they depend on, so none can be stale. One that cannot
be read is made again.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dpyseg.api.files.archive import read_archive, write_archive
from dpyseg.api.files.damage import FormatError
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.tiling.tile import Tile

TILES = "tiles"


@dataclass(frozen=True)
class TileCache:
    folder: Path

    @classmethod
    def of(cls, cache: Path, digest: str, *settings: object) -> Self:
        """Within `cache`, for the scene whose content has this digest."""
        return cls(_scene_folder(cache, digest) / cache_key(*settings, fitted=True))

    def load(self, number: int) -> Tile | None:
        with suppress(FileNotFoundError, FormatError), read_archive(self._path(number)) as content:
            fields: dict[str, Any] = {**content[0]["tile"], **content[1]}
            return Tile(**fields)
        return None

    def save(self, number: int, tile: Tile) -> None:
        arrays = {name: x for name, x in vars(tile).items() if x is not None}
        facts = {name: arrays.pop(name) for name in ("elbo", "converged", "notes")}
        write_archive(self._path(number), {"kind": "cache", "tile": facts}, arrays)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.npz"


def holds_tiles(cache: Path) -> bool:
    return (cache / TILES).is_dir()


def forget(cache: Path, digest: str) -> None:
    """Remove a scene's tiles under all settings, and the folders that are then empty."""
    shutil.rmtree(_scene_folder(cache, digest), ignore_errors=True)
    with suppress(OSError):
        (cache / TILES).rmdir()
        cache.rmdir()


def _scene_folder(cache: Path, digest: str) -> Path:
    return cache / TILES / digest[:32]
