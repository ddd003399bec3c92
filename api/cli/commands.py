"""What the subcommands do. Each takes its options by name, and returns the exit status."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dpyseg.analysis.comparison import check_request, compare
from dpyseg.api.cli.batch import Batch, Outcome
from dpyseg.api.cli.extras import Extras
from dpyseg.api.discover.run import SUPERPIXEL_COUNT, discover
from dpyseg.api.discover.tasks import category_entry
from dpyseg.api.files.companions import Companions
from dpyseg.api.files.declarations import to_json
from dpyseg.api.files.finding import find_images, name_images
from dpyseg.api.files.hashes import archive_digest, cache_key
from dpyseg.api.files.masks import read_mask
from dpyseg.api.files.writing import say
from dpyseg.api.loading import load
from dpyseg.api.segmentation import segment
from dpyseg.api.segmentation_fit import Collection, SegmentationFit
from dpyseg.api.study.variants import BUILT_IN, with_settings
from dpyseg.api.workers import default_jobs
from dpyseg.inference.nested_levels import checked_details
from dpyseg.inference.record import FitWarning
from dpyseg.models import DPY, Model
from dpyseg.preprocessing import NormalizedCuts, Watershed, preprocess
from dpyseg.preprocessing.checks import check_device, check_seed
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.pretrained import pretrained_features

SUPERPIXELS = {"watershed": Watershed, "ncut": NormalizedCuts}


def segment_files(
    inputs: Sequence[Path],
    out: Path,
    uncertainty: bool,
    table: bool,
    levels: Sequence[float],
    mask: Path | None,
    jobs: int | None,
    device: str,
    model: Path | None,
    detail: float | None,
    **settings: Any,
) -> int:
    declared = model_in(model)
    declared = declared if detail is None else replace(declared, detail=detail)
    check_seed(settings["seed"])
    settings["detail"] = declared.detail
    source = {} if model is None else {"model": str(model)}
    details = sorted(set(checked_details(declared, levels))) if levels else []
    extras = Extras(uncertainty, table, tuple(details))
    work = partial(_segment, declared, extras, settings, source, check_device(device))
    features = pretrained_features(settings["pretrained"])
    key = cache_key(to_json(declared), settings, extras, features, fitted=True)
    companions = [] if mask is None else [Companions("mask", mask, read_mask)]
    batch = Batch(work, key, extras.kinds, companions=companions)
    return batch.run(inputs, out, jobs if device == "cpu" else jobs or 1)


def model_in(path: Path | None) -> Model:
    """The declaration that `--model` names."""
    model = DPY() if path is None else load(path)
    if not isinstance(model, Model):
        raise ValueError(f"{path} holds no model of its own: make one with dpyseg learn")
    return model


def _segment(
    model: Model,
    extras: Extras,
    settings: dict[str, Any],
    source: dict[str, str],
    device: Any,
    pixels: Pixels,
) -> Outcome:
    options = settings | {"superpixels": SUPERPIXELS[settings["superpixels"]]()}
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        result = segment(pixels, model=model, device=device, **options)
    fit = result.fit
    found = {"segments": result.count, "elbo": round(fit.elbo, 1), "converged": fit.converged}
    entry = found | source | settings | {"notes": fit.notes}
    return Outcome(fit.data[0], result.assignments, entry, extras.files(result))


def label_files(model: Path, inputs: Sequence[Path], out: Path, jobs: int | None) -> int:
    saved = load(model)
    collection = saved.collection if isinstance(saved, SegmentationFit) else saved
    if not isinstance(collection, Collection):
        raise ValueError(f"{model} holds no categories: make one with dpyseg discover")
    batch = Batch(
        partial(_label, collection, str(model)),
        cache_key(collection, fitted=True),
        model_digest=archive_digest(model),
    )
    return batch.run(inputs, out, jobs)


def _label(collection: Collection, model: str, pixels: Pixels) -> Outcome:
    fit = collection.fit(pixels)
    categories = fit.class_probs()[0].argmax(1)
    entry = {"model": model, **category_entry(fit.data[0], categories), "notes": []}
    return Outcome(fit.data[0], categories, entry)


def discover_files(inputs: Sequence[Path], out: Path, jobs: int | None, **options: Any) -> int:
    images = name_images(find_images(inputs, out))
    options["superpixels"] = SUPERPIXELS[options["superpixels"]](SUPERPIXEL_COUNT)
    options["jobs"] = default_jobs(len(images)) if jobs is None else jobs
    with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
        result = discover(images, out=out, progress=True, **options)
    for warning in caught:
        say(str(warning.message))
    print(
        f"Found {len(result.shares)} categories in {len(result.items)} of {len(images)} images: "
        f"open {out / 'report.html'}"
    )
    return 1 if result.errors else 0


def compare_files(
    inputs: Sequence[Path],
    models: Sequence[str],
    detail: float,
    superpixels: str,
    pretrained: bool | str,
    seed: int,
    seeds: int,
    held_out: str | None,
    as_json: bool,
    device: str,
) -> int:
    variants = {name: with_settings(BUILT_IN[name], detail=detail) for name in models}
    check_seed(seed)
    paths, method = find_images(inputs), SUPERPIXELS[superpixels]()
    data = preprocess(paths, superpixels=method, pretrained=pretrained, seed=seed)
    data = data.to(check_device(device))
    check_request(data, seeds, held_out)
    fits = {
        name: SegmentationFit.solve(variant.model, data, variant.options(seed))
        for name, variant in tqdm(variants.items(), unit="model")
    }
    table = compare(fits, seeds=seeds, held_out=held_out)
    print(json.dumps(table.records(), indent=2) if as_json else table)
    return 0
