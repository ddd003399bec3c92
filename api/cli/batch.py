"""Running `segment` or `label` over many images, into an output folder."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.pictures import overlay
from dpyseg.api.files.finding import find_images, name_images
from dpyseg.api.files.folder import open_folder
from dpyseg.api.files.hashes import digest_of, unchanged
from dpyseg.api.files.image_results import ImageResult
from dpyseg.api.files.layout import Entry
from dpyseg.api.files.writing import say
from dpyseg.api.workers import Failure, default_jobs, workers
from dpyseg.preprocessing import ImageError
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.images.reading import Pixels, read_pixels


class Outcome(NamedTuple):
    """What a command makes of one image."""

    scene: Scene
    ids: np.ndarray  #: of each superpixel
    entry: Entry  #: for the summary
    maps: Mapping[str, np.ndarray] = {}  #: (H, W) from 0 to 1, by their kind in `IMAGE_FILES`


@dataclass(frozen=True)
class Batch:
    work: Callable[[Pixels], Outcome]
    key: str  #: a hash of all but the image that a result depends on
    maps: Sequence[str] = ()  #: the kinds of map that `work` gives
    model_digest: str | None = None  #: of the model whose categories the ids are, if they are

    def run(self, inputs: Sequence[Path], out: Path, jobs: int | None) -> int:
        """Write the results that are missing or stale. Returns the exit status."""
        if jobs is not None:
            check_count("jobs", jobs, 1024)
        found, digest = find_images(inputs, out), cache(_digest_if_readable)
        with open_folder(out, "categories" if self.model_digest else "segments", say) as folder:
            images = name_images(found, folder.results, digest)
            folder.check_free(images, ("labels", "overlay", *self.maps))
            if self.model_digest:
                folder.take_model(self.model_digest, images)
            names = folder.plan(images, self.key, lambda name: digest(images[name]))
            kept = len(images) - len(names) - len(folder.failed)
            with workers(jobs=min(jobs or default_jobs(len(names)), len(names))) as mapper:
                done = mapper(self._make, [(name, images[name]) for name in names])
                bar = tqdm(done, total=kept + len(names), initial=kept, unit="image")
                for result, name in zip(bar, names, strict=True):
                    path = images[name]
                    if isinstance(result, Failure):
                        folder.fail(name, path, result.message(path, name), digest(path))
                        continue
                    folder.store(name, result)
                    for note in result.notes:
                        say(f"{path}: warning: {note}")
        verb = "Labelled" if self.model_digest else "Segmented"
        good = len(images) - len(folder.failed)
        note = f" ({kept} were already there)" if kept else ""
        print(f"{verb} {good} of {len(images)} images into {out}{note}")
        return int(good < len(images))

    def _make(self, image: tuple[str, Path]) -> ImageResult:
        (name, path), started = image, time.perf_counter()
        with unchanged(path, digest := digest_of(path)):
            pixels = read_pixels(path)
        scene, ids, entry, maps = self.work(pixels)
        assert scene.rgb is not None
        images = {"labels": scene.paint(ids, pixels.rgb)}
        images["overlay"] = overlay(scene.rgb, scene.graph.spread(ids))
        images |= {kind: np.rint(255 * values).astype(np.uint8) for kind, values in maps.items()}
        entry |= {"model_digest": self.model_digest} if self.model_digest else {}
        result = ImageResult.of(name, images, entry | {"digest": digest, "key": self.key})
        return result._replace(seconds=round(time.perf_counter() - started, 3))


def _digest_if_readable(path: Path) -> str | None:
    with suppress(ImageError):
        return digest_of(path)
    return None
