"""Fitting the tiles of one scene on workers, without those that are cached."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tqdm import tqdm

from dpyseg.api.files.hashes import content_digest, digest_of, unchanged
from dpyseg.api.files.sources import ImageFile, absolute, choice_of, path_of
from dpyseg.api.files.writing import check_writable
from dpyseg.api.presets import Preset
from dpyseg.api.tiling.cache import TileCache, forget
from dpyseg.api.tiling.grid import Grid
from dpyseg.api.tiling.tile import Task, Tile, TileFitter
from dpyseg.api.workers import Failure, default_jobs, eager_workers
from dpyseg.preprocessing.images.raster import ImageError, check_size, errors_named
from dpyseg.preprocessing.images.reading import NOTHING_LEFT, ImageSource
from dpyseg.preprocessing.images.windows import Windows
from dpyseg.preprocessing.pretrained import pretrained_features


@dataclass(frozen=True)
class Resources:
    """Where the work is done and kept. None of it changes a result."""

    client: Any = None
    jobs: int | None = 1  #: None is one a core
    progress: bool = False
    cache: Path | None = None


@dataclass(frozen=True, eq=False)
class TileRun:
    """All that it takes to fit a scene's tiles, which may be done again for their `doubts`."""

    scene: Windows
    grid: Grid
    fitter: TileFitter
    markers: np.ndarray | None
    resources: Resources
    file: ImageFile | None  #: None if the scene is in memory
    digest: str  #: of the file's content, or of the pixels if those are needed for a cache

    @classmethod
    def of(
        cls,
        source: ImageSource,
        scene: Windows,
        preset: Preset,
        markers: np.ndarray | None,
        resources: Resources,
        pretrained: bool | str,
        device: str | torch.device | None,
        seed: int,
    ) -> Self:
        with errors_named(scene.name):
            check_size(*scene.shape)
            if markers is not None and markers.shape != scene.shape:
                raise ImageError(f"markers must have the shape {scene.shape}, not {markers.shape}")
        if resources.cache:
            check_writable(resources.cache)
        file = absolute(source) if path_of(source) else None
        digest = content_digest(file) if file else _digest(scene) if resources.cache else ""
        grid, markers = Grid.of(scene.shape, preset), _own(markers)
        fitter = TileFitter(preset, grid.zoom, pretrained, device, int(seed))
        return cls(scene.kept(), grid, fitter, markers, resources, file, digest)

    def tiles(self, doubts: bool) -> list[Tile]:
        """Raises `ImageError` at the first tile that fails."""
        cache, windows, resources = self._cache(), self.grid.windows, self.resources
        stored = ((number, cache and cache.load(number)) for number in range(len(windows)))
        done = {n: tile for n, tile in stored if tile and (tile.doubts is not None or not doubts)}
        missing = [number for number in range(len(windows)) if number not in done]
        jobs = min(resources.jobs or default_jobs(len(missing)), len(missing))
        hidden = not resources.progress
        with (
            self.unchanged(),
            eager_workers(resources.client, jobs) as mapper,
            tqdm(total=len(windows), initial=len(done), unit="tile", disable=hidden) as bar,
        ):
            for place, tile in mapper(replace(self.fitter, doubts=doubts), _Tasks(self, missing)):
                number = missing[place]
                if isinstance(tile, Failure):
                    cause = tile.cause.removeprefix(f"{self.scene.name}: ")
                    raise ImageError(f"{self.scene.name}: {self.grid.name(number)}: {cause}")
                if cache:
                    cache.save(number, tile)
                done[number] = tile
                bar.update()
        if not any(len(tile.markers) for tile in done.values()):
            raise ImageError(f"{self.scene.name}: {NOTHING_LEFT}")
        return [done[number] for number in range(len(windows))]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check after some reading that the file is what it was. If not, nor may its tiles be."""
        yield
        if self.file:
            try:
                with unchanged(self.file, self.digest, content_digest):
                    pass
            except ImageError:
                if self.resources.cache:
                    forget(self.resources.cache, self.digest)
                raise

    def _cache(self) -> TileCache | None:
        if not self.resources.cache:
            return None
        fitter = self.fitter
        settings = fitter.preset.changed(smallest=0), fitter.seed, fitter.pretrained
        maps = [None if x is None else _array_digest(x) for x in (self.scene.mask, self.markers)]
        others = pretrained_features(fitter.pretrained), choice_of(self.file), maps
        return TileCache.of(self.resources.cache, self.digest, settings, others)


@dataclass(frozen=True, eq=False)
class _Tasks(Sequence[Task]):
    """Each is made when it is sent, since it may hold its pixels."""

    run: TileRun
    numbers: Sequence[int]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: Any) -> Any:
        rows, columns = window = self.run.grid.window(self.numbers[place])
        markers = None if self.run.markers is None else self.run.markers[window]
        shape = rows.stop - rows.start, columns.stop - columns.start
        return Task(self.run.scene.reader(*window), shape, markers)


def _own(markers: np.ndarray | None) -> np.ndarray | None:
    """A copy, unless nothing is marked."""
    return markers.copy() if markers is not None and markers.any() else None


def _array_digest(array: np.ndarray) -> tuple[str, str]:
    return array.dtype.str, hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def _digest(scene: Windows) -> str:
    parts = [pixels and digest_of(pixels) for _, pixels in scene.blocks()]
    return hashlib.sha256(ascii((scene.shape, parts)).encode()).hexdigest()
