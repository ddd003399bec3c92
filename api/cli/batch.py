"""Running `segment` or `label` over many images, into an output folder."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.pictures import overlay
from dpyseg.api.files.companions import Companion, Companions, key_with, pair_companions
from dpyseg.api.files.finding import find_images, name_images
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.folder import ResultFolder, open_folder
from dpyseg.api.files.hashes import content_digest, unchanged
from dpyseg.api.files.image_results import ImageResult
from dpyseg.api.files.layout import COVER, Entry
from dpyseg.api.files.sources import ImageFile, absolute, choice_of
from dpyseg.api.files.writing import say
from dpyseg.api.tiling.cache import forget, holds_tiles
from dpyseg.api.tiling.run import Resources
from dpyseg.api.workers import Failure, attempt, default_jobs, workers
from dpyseg.preprocessing import ImageError
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.images.windows import Windows, open_scene

Files = Mapping[str, np.ndarray | bytes]  #: by their kind, as pixels or as bytes
CACHE = "cache"
Digests = Callable[[ImageFile], str | None]


class Outcome(NamedTuple):
    """What a command makes of one image."""

    scene: Scene
    grid: np.ndarray  #: (h, w) ids at the working size
    entry: Entry  #: for the summary
    files: Files = {}  #: further ones. Labels given here are not painted again


class Tiling(Protocol):
    """The work on scenes that are too large for one process."""

    def needs_tiles(self, scene: Windows) -> bool: ...

    def in_tiles(
        self, path: ImageFile, scene: Windows, resources: Resources
    ) -> tuple[Entry, Files]:
        """All of an image's files. It takes companions as `Batch.work` does."""


class Task(NamedTuple):
    name: str
    path: ImageFile
    key: str  #: a hash of all but the image that its result depends on
    companions: Mapping[Companions, Companion]  #: those that this image has

    def anchored(self) -> Task:
        """With absolute paths, since a cluster's workers have their own directories."""
        files = {each: x._replace(path=absolute(x.path)) for each, x in self.companions.items()}
        return self._replace(path=absolute(self.path), companions=files)


@dataclass(frozen=True)
class Batch:
    #: Takes an image's pixels and, as keywords, the content of each companion that it has.
    #: The exception is a mask, which the pixels carry.
    work: Callable[..., Outcome]
    key: str  #: a hash of the settings
    kinds: Sequence[str] = ()  #: of the further files that `work` gives
    model_digest: str | None = None  #: of the model whose categories the ids are, if they are
    companions: Sequence[Companions] = ()
    names: Mapping[int, str] = field(default_factory=dict)  #: of that model's ids
    tiling: Tiling | None = None

    def run(self, inputs: Sequence[Path], out: Path, jobs: int | None, client: Any = None) -> int:
        """Write the results that are missing or stale. Returns the exit status."""
        if jobs is not None:
            check_count("jobs", jobs, 1024)
        found, digest = find_images(inputs, out), cache(_digest_if_readable)
        found, paired = pair_companions(found, self.companions)
        with open_folder(out, "categories" if self.model_digest else "segments", say) as folder:
            images = name_images(found, folder.results, digest)
            folder.check_free(
                images, ("labels", "overlay", *self.kinds), *[COVER] * bool(self.model_digest)
            )
            if self.model_digest:
                folder.take_model(self.model_digest, images)
                folder.name_classes(self.names)
            keys = {name: key_with(self._key(path), paired[path]) for name, path in images.items()}
            names = folder.plan(images, keys, lambda name: digest(images[name]))
            tasks = [Task(name, images[name], keys[name], paired[images[name]]) for name in names]
            kept = len(images) - len(names) - len(folder.failed)
            tasks = [task.anchored() for task in tasks] if client else tasks
            resources, large = Resources(client, jobs, True, out / CACHE), []
            with workers(client, min(jobs or default_jobs(len(names)), len(names))) as mapper:
                accompanied = [task for task in tasks if task.companions]
                for task, problem in zip(accompanied, mapper(_check, accompanied), strict=True):
                    if isinstance(problem, Failure) and problem.names_image:
                        raise ValueError(problem.message(task.path, task.name))
                with tqdm(total=kept + len(names), initial=kept, unit="image") as bar:
                    for result, task in zip(mapper(self._make, tasks), tasks, strict=True):
                        if result is None:
                            large.append(task)
                            bar.total -= 1
                            bar.leave = bar.total > 0
                        else:
                            _deliver(folder, task, result, digest)
                            bar.update()
            for task in large:  # one at a time, each on all the workers
                folder.flush()
                result = attempt(partial(self._make_in_tiles, resources), task)
                _deliver(folder, task, result, digest)
                _forget_tiles(folder, {task.name: task.path}, digest)
            _forget_tiles(folder, images, digest)  # of a run that was killed just before that
            if self.model_digest:
                folder.write_cover(self.names)
        verb = "Labelled" if self.model_digest else "Segmented"
        good = len(images) - len(folder.failed)
        note = f" ({kept} were already there)" if kept else ""
        print(f"{verb} {good} of {len(images)} images into {out}{note}")
        return int(good < len(images))

    def _key(self, image: ImageFile) -> str:
        """The choice of bands is a setting, so that a mistake in it costs no earlier results."""
        return fingerprint((self.key, choice)) if (choice := choice_of(image)) else self.key

    def _make(self, task: Task) -> ImageResult | None:
        """None if it needs tiles. To find that out, the driver would have to decode every PNG."""
        started, given = time.perf_counter(), _companions(task)
        with unchanged(task.path, digest := content_digest(task.path), content_digest):
            # A mask is applied in reading, so that what it hides cannot set the range of values.
            opened = open_scene(task.path, given.pop("mask", None))
            if self.tiling and self.tiling.needs_tiles(opened):
                return None
            pixels = opened.whole()
        del opened  # with the values of a decoded file
        scene, grid, entry, files = self.work(pixels, **given)
        assert scene.rgb is not None
        parts = {
            "labels": files["labels"] if "labels" in files else scene.enlarged(grid, pixels.rgb)
        }
        parts |= {"overlay": overlay(scene.rgb, grid), **files}
        bands = pixels.band_names if pixels.spectral else None
        return self._result(task, parts, entry, bands, digest, started)

    def _make_in_tiles(self, resources: Resources, task: Task) -> ImageResult:
        assert self.tiling
        started, given = time.perf_counter(), _companions(task)
        with unchanged(task.path, digest := content_digest(task.path), content_digest):
            scene = open_scene(task.path, given.pop("mask", None))
            entry, parts = self.tiling.in_tiles(task.path, scene, resources, **given)
        bands = scene.band_names if scene.spectral else None
        return self._result(task, parts, entry, bands, digest, started)

    def _result(
        self,
        task: Task,
        parts: Files,
        entry: Entry,
        band_names: Sequence[str] | None,
        digest: str,
        started: float,
    ) -> ImageResult:
        name, path, key, companions = task
        entry |= choice_of(path) | ({"band_names": band_names} if band_names else {})
        entry |= {each.kind: str(file.path) for each, file in companions.items()}
        entry |= {"model_digest": self.model_digest} if self.model_digest else {}
        result = ImageResult.of(name, parts, entry | {"digest": digest, "key": key}, path)
        return result._replace(seconds=round(time.perf_counter() - started, 3))


def _companions(task: Task) -> dict[str, Any]:
    return {each.kind: each.load(file) for each, file in task.companions.items()}


def _deliver(
    folder: ResultFolder, task: Task, result: ImageResult | Failure, digest: Digests
) -> None:
    name, path = task.name, task.path
    if isinstance(result, Failure):
        folder.fail(name, path, result.message(path, name), digest(path))
        return
    folder.store(name, result)
    for note in result.notes:
        say(f"{path}: warning: {note}")


def _forget_tiles(folder: ResultFolder, images: Mapping[str, ImageFile], digest: Digests) -> None:
    """Those of the images that have their results, once these are on disk."""
    if holds_tiles(folder.out / CACHE):
        folder.flush()
        for name in images.keys() - folder.failed:
            if content := digest(images[name]):
                forget(folder.out / CACHE, content)


def _check(task: Task) -> None:
    for companions, file in task.companions.items():
        companions.check(task.path, file)


def _digest_if_readable(path: ImageFile) -> str | None:
    with suppress(ImageError):
        return content_digest(path)
    return None
