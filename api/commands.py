"""What the subcommands do. Each takes its options by name, and returns the exit status."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.comparison import check_request, compare
from dpyseg.collection import Collection, digest_of
from dpyseg.discovering import SUPERPIXEL_COUNT, discover
from dpyseg.files import result_folders, say
from dpyseg.finding import find_images
from dpyseg.fitting import Fit, FitWarning
from dpyseg.guides import ThesisGuide
from dpyseg.inference.options import Options, check_device, check_seed
from dpyseg.inference.solution import solve
from dpyseg.models import DPY, HPY, MultiImageDPY, SquaredExponential
from dpyseg.preprocessing import NormalizedCuts, Watershed, preprocess
from dpyseg.preprocessing.reading import Pixels
from dpyseg.results import Outcome, Results
from dpyseg.segmenting import segment
from dpyseg.storage import load
from dpyseg.workers import default_jobs

SUPERPIXELS = {"watershed": Watershed, "ncut": NormalizedCuts}


def segment_files(
    inputs: Sequence[Path],
    out: Path,
    uncertainty: bool,
    jobs: int | None,
    device: str,
    **settings: Any,
) -> int:
    DPY(detail=settings["detail"])
    check_seed(settings["seed"])
    work = partial(_segment, uncertainty, settings, check_device(device))
    results = Results(out, "segments", work, settings | {"uncertainty": uncertainty})
    return results.run(inputs, "Segmented", jobs if device == "cpu" else jobs or 1)


def _segment(uncertainty: bool, settings: dict[str, Any], device: Any, pixels: Pixels) -> Outcome:
    options = settings | {"superpixels": SUPERPIXELS[settings["superpixels"]]()}
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        result = segment(pixels, device=device, **options)
    fit, maps = result.fit, {}
    if uncertainty:
        maps = {"boundaries": result.boundary_probability, "uncertainty": result.uncertainty}
    found = {"segments": result.count, "elbo": round(fit.elbo, 1), "converged": fit.converged}
    return Outcome(fit, result.assignments, found | settings, maps)


def label_files(model: Path, inputs: Sequence[Path], out: Path, jobs: int | None) -> int:
    saved = load(model)
    collection = saved.collection if type(saved) is Fit else saved
    if not isinstance(collection, Collection):
        raise ValueError(f"{model} holds no categories: make one with dpyseg discover")
    results = Results(
        out, "categories", partial(_label, collection, str(model)), {"model": digest_of(model)}
    )
    return results.run(inputs, "Labelled", jobs)


def _label(collection: Collection, model: str, pixels: Pixels) -> Outcome:
    fit = collection.fit(pixels)
    categories = fit.class_probs()[0].argmax(1)
    entries = {"model": model, "categories": np.unique(categories).tolist()}
    return Outcome(replace(fit, notes=[]), categories, entries)


def discover_files(
    inputs: Sequence[Path],
    out: Path,
    model: str,
    breadth: float | None,
    superpixels: str,
    pretrained: bool | str,
    jobs: int | None,
    scheduler: str | None,
    seed: int,
) -> int:
    images = find_images(inputs, out, result_folders(out))
    jobs = default_jobs(len(images)) if jobs is None else jobs
    with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
        result = discover(
            images,
            model=model,
            breadth=breadth,
            superpixels=SUPERPIXELS[superpixels](SUPERPIXEL_COUNT),
            pretrained=pretrained,
            out=out,
            client=scheduler,
            jobs=jobs,
            progress=True,
            seed=seed,
        )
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
    variants: dict[str, Any] = {
        "dpy": (DPY(detail=detail), None),
        "hpy": (HPY(detail=detail), None),
        "multi-image-dpy": (MultiImageDPY(detail=detail), None),
        "distance-dpy": (DPY(detail=detail, kernel=SquaredExponential()), None),
        "thesis-guide": (DPY(detail=detail, kernel=SquaredExponential()), ThesisGuide),
    }
    check_seed(seed)
    data = preprocess(
        find_images(inputs).values(),
        superpixels=SUPERPIXELS[superpixels](),
        pretrained=pretrained,
        seed=seed,
    ).to(check_device(device))
    check_request(data, seeds, held_out)
    fits = {
        name: solve(variants[name][0], data, Options(guide=variants[name][1], seed=seed))
        for name in tqdm(models, unit="model")
    }
    table = compare(fits, seeds=seeds, held_out=held_out)
    print(json.dumps(table.records(), indent=2) if as_json else table)
    return 0
