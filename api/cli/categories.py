"""What `dpyseg discover`, `teach` and `label` do."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dpyseg.api.cli.batch import Batch, Outcome
from dpyseg.api.cli.commands import SUPERPIXELS
from dpyseg.api.discover.methods import SUPERPIXEL_COUNT
from dpyseg.api.discover.result import Discovery
from dpyseg.api.discover.run import Images, discover
from dpyseg.api.files.finding import find_images, name_images
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.hashes import archive_digest, cache_key
from dpyseg.api.files.layout import COVER, REPORT
from dpyseg.api.files.writing import say
from dpyseg.api.labeller import Labeller
from dpyseg.api.loading import load
from dpyseg.api.segmentation_fit import Collection, SegmentationFit
from dpyseg.api.teach.run import teach
from dpyseg.api.workers import default_jobs
from dpyseg.inference.record import FitWarning
from dpyseg.preprocessing.images.reading import Pixels, name_of


def discover_files(inputs: Sequence[Path], out: Path, **options: Any) -> int:
    images = name_images(find_images(inputs, out))
    result = _run(discover, images, len(images), out, **options)
    print(f"Found {len(result.shares)} categories in {_how_many(result)}: open {out / REPORT}")
    return int(bool(result.errors))


def teach_files(inputs: Sequence[Path], out: Path, **options: Any) -> int:
    result = _run(teach, inputs, 10**6, out, **options)  # it tells images from markers itself
    marked = sum(item.markers is not None for item in result.items)
    print(
        f"Labelled {_how_many(result)} with {len(result.collection.ids)} classes, from the marks "
        f"on {marked}: open {out / REPORT} and {out / COVER}"
    )
    for name in result.worth_marking[:1]:
        print(f"Most worth marking next: {name_of(result.items[result.names.index(name)].source)}")
    return int(bool(result.errors))


def _run[R](
    work: Callable[..., R],
    images: Images,
    most_images: int,
    out: Path,
    superpixels: str | None,
    jobs: int | None,
    **options: Any,
) -> R:
    options["superpixels"] = superpixels and SUPERPIXELS[superpixels](SUPERPIXEL_COUNT)
    options["jobs"] = default_jobs(most_images) if jobs is None else jobs
    with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
        result = work(images, out=out, progress=True, **options)
    for warning in caught:
        say(str(warning.message))
    return result


def _how_many(result: Discovery[Any]) -> str:
    return f"{len(result.items)} of {len(result.items) + len(result.errors)} images"


def label_files(
    model: Path, inputs: Sequence[Path], out: Path, names: Path | None, jobs: int | None
) -> int:
    saved, digest = load(model), archive_digest(model)
    labeller = saved.collection if isinstance(saved, SegmentationFit) else saved
    if not isinstance(labeller, Labeller):
        raise ValueError(f"{model} holds no categories: make one with dpyseg discover or teach")
    if names is not None:
        if not isinstance(labeller, Collection):
            raise ValueError(f"{model} has taught classes: give their names to dpyseg teach")
        labeller = labeller.named(names)
        digest = fingerprint((digest, labeller.names))  # merging changes what the ids mean
    work, key = partial(_label, labeller, str(model)), cache_key(labeller, fitted=True)
    return Batch(work, key, model_digest=digest, names=labeller.classes).run(inputs, out, jobs)


def _label(labeller: Labeller, model: str, pixels: Pixels) -> Outcome:
    found = labeller.classify(pixels)
    return Outcome(found.scene, found.grid, {"model": model, **found.entry(), "notes": []})
