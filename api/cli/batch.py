"""Running `segment` or `label` over many images, into an output folder."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.pictures import overlay
from dpyseg.api.files.companions import Companion, Companions, key_with, pair_companions
from dpyseg.api.files.finding import find_images, name_images
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.folder import open_folder
from dpyseg.api.files.hashes import content_digest, unchanged
from dpyseg.api.files.image_results import ImageResult
from dpyseg.api.files.layout import COVER, Entry
from dpyseg.api.files.sources import ImageFile, choice_of
from dpyseg.api.files.writing import say
from dpyseg.api.workers import Failure, default_jobs, workers
from dpyseg.preprocessing import ImageError
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.images.reading import read_pixels


class Outcome(NamedTuple):
    """What a command makes of one image."""

    scene: Scene
    grid: np.ndarray  #: (h, w) ids at the working size
    entry: Entry  #: for the summary
    #: Further files by their kind, as pixels or as bytes. Labels given here are not painted again.
    files: Mapping[str, np.ndarray | bytes] = {}


class Task(NamedTuple):
    name: str
    path: ImageFile
    key: str  #: a hash of all but the image that its result depends on
    companions: Mapping[Companions, Companion]  #: those that this image has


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

    def run(self, inputs: Sequence[Path], out: Path, jobs: int | None) -> int:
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
            with workers(jobs=min(jobs or default_jobs(len(names)), len(names))) as mapper:
                accompanied = [task for task in tasks if task.companions]
                for task, problem in zip(accompanied, mapper(_check, accompanied), strict=True):
                    if isinstance(problem, Failure) and problem.names_image:
                        raise ValueError(problem.message(task.path, task.name))
                bar = tqdm(
                    mapper(self._make, tasks), total=kept + len(names), initial=kept, unit="image"
                )
                for result, name in zip(bar, names, strict=True):
                    path = images[name]
                    if isinstance(result, Failure):
                        folder.fail(name, path, result.message(path, name), digest(path))
                        continue
                    folder.store(name, result)
                    for note in result.notes:
                        say(f"{path}: warning: {note}")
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

    def _make(self, task: Task) -> ImageResult:
        (name, path, key, companions), started = task, time.perf_counter()
        given = {each.kind: each.load(file) for each, file in companions.items()}
        with unchanged(path, digest := content_digest(path), content_digest):
            # A mask is applied in reading, so that what it hides cannot set the range of values.
            pixels = read_pixels(path, given.pop("mask", None))
        scene, grid, entry, files = self.work(pixels, **given)
        assert scene.rgb is not None
        parts = {
            "labels": files["labels"] if "labels" in files else scene.enlarged(grid, pixels.rgb)
        }
        parts |= {"overlay": overlay(scene.rgb, grid), **files}
        entry |= choice_of(path) | ({"band_names": pixels.band_names} if pixels.spectral else {})
        entry |= {each.kind: str(file.path) for each, file in companions.items()}
        entry |= {"model_digest": self.model_digest} if self.model_digest else {}
        result = ImageResult.of(name, parts, entry | {"digest": digest, "key": key}, path)
        return result._replace(seconds=round(time.perf_counter() - started, 3))


def _check(task: Task) -> None:
    for companions, file in task.companions.items():
        companions.check(task.path, file)


def _digest_if_readable(path: ImageFile) -> str | None:
    with suppress(ImageError):
        return content_digest(path)
    return None
