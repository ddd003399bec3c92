"""A folder of results, one set of files for each image, that a command can be run into again.

An image's label file is written last, and carries its record with a hash of all that it depends
on. So a result is whole if that file is there, and is current if the hash agrees.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.pictures import overlay
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.hashes import cache_key, digest_of
from dpyseg.api.files.writing import (
    RESULT_FILES,
    check_results,
    label_record,
    read_summary,
    remove_partial_files,
    say,
    write_image,
    write_json,
    write_labels,
)
from dpyseg.api.workers import default_jobs, workers
from dpyseg.inference.record import Fit
from dpyseg.preprocessing import ImageError
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.images.reading import Pixels, read_pixels

Record = dict[str, Any]


class Outcome(NamedTuple):
    fit: Fit
    ids: np.ndarray  #: of each superpixel
    entries: Record  #: for the summary
    maps: Mapping[str, np.ndarray] = {}  #: (H, W) from 0 to 1, by their names in `RESULT_FILES`


@dataclass(frozen=True)
class Results:
    out: Path
    holds: str  #: "segments" or "categories"
    work: Callable[[Pixels], Outcome]
    settings: Record  #: all else that the results depend on

    def run(self, inputs: Sequence[Path], verb: str, jobs: int | None) -> int:
        """Write the results that are missing or stale. Returns the exit status."""
        if jobs is not None:
            check_count("jobs", jobs, 1024)
        summary = read_summary(self.out) or {"holds": self.holds, "images": {}}
        owners = {name: Path(r["source"]) for name, r in summary["images"].items() if "source" in r}
        images, started = find_images(inputs, self.out, owners), time.time()
        check_results(self.out, images, self.holds)
        records = {name: self._current(name, path) for name, path in images.items()}
        wanted = [(name, path) for name, path in images.items() if not records[name]]
        kept = len(images) - len(wanted)
        try:
            with workers(jobs=min(jobs or default_jobs(len(wanted)), len(wanted))) as mapper:
                done = mapper(partial(Results._make, self), wanted)
                progress = tqdm(done, total=len(images), initial=kept, unit="image")
                for record, (name, path) in zip(progress, wanted, strict=True):
                    records[name] = record
                    for note in record.get("notes", []):
                        say(f"{path}: warning: {note}")
                    if "error" in record:
                        say(record["error"])
        finally:
            others = {name: old for name, old in summary["images"].items() if name not in records}
            finished = {
                name: record | {"source": str(images[name].resolve())}
                for name, record in records.items()
                if record
            }
            write_json(self.out / "summary.json", summary | {"images": others | finished})
        remove_partial_files(self.out, before=started)
        good = sum("error" not in record for record in finished.values())
        note = f" ({kept} were already there)" if kept else ""
        print(f"{verb} {good} of {len(images)} images into {self.out}{note}")
        return int(good < len(images))

    def _key(self, path: Path) -> str:
        return cache_key(self.settings, digest_of(path), fitted=True)

    def _current(self, name: str, path: Path) -> Record | None:
        record = label_record(self.out / RESULT_FILES["labels"].format(name))
        try:
            if not record or record.get("key") != self._key(path):
                return None
        except ImageError:
            return None
        files = {kind: RESULT_FILES[kind].format(name) for kind in RESULT_FILES if kind in record}
        whole = all((self.out / file).exists() for file in files.values())
        return record | files | {"input": str(path)} if whole else None

    def _make(self, image: tuple[str, Path]) -> Record:
        (name, path), started = image, time.perf_counter()
        files = {kind: pattern.format(name) for kind, pattern in RESULT_FILES.items()}
        try:
            key, pixels = self._key(path), read_pixels(path)
            fit, ids, entries, maps = self.work(pixels)
        except ImageError as error:
            if path.exists():  # a mistyped path says nothing against an earlier result
                self._remove(files)
            return {"input": str(path), "error": str(error)}
        scene = fit.data[0]
        assert scene.rgb is not None
        labels = scene.paint(ids, pixels.rgb)
        self._remove(files)
        write_image(self.out / files["overlay"], overlay(scene.rgb, scene.graph.spread(ids)))
        for kind, values in maps.items():
            write_image(self.out / files[kind], np.rint(255 * values).astype(np.uint8))
        record = {kind: files[kind] for kind in ("labels", "overlay", *maps)} | entries
        record |= {"notes": fit.notes, "key": key}
        write_labels(self.out / files["labels"], labels, json.dumps(record))
        return {"input": str(path), **record, "seconds": round(time.perf_counter() - started, 3)}

    def _remove(self, files: Mapping[str, str]) -> None:
        """The labels go first, so that they never vouch for files from other settings."""
        for file in files.values():
            (self.out / file).unlink(missing_ok=True)
