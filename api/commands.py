"""What the subcommands do. Each takes its options by name, and returns the exit status."""

import json
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from dpyseg.analysis.comparison import check_request, compare
from dpyseg.analysis.pictures import overlay
from dpyseg.collection import Collection
from dpyseg.discovering import SUPERPIXEL_COUNT, discover, result_folders
from dpyseg.files import atomically, find_images, say, write_json, write_labels
from dpyseg.fitting import Fit, FitWarning
from dpyseg.guides import ThesisGuide
from dpyseg.inference.options import Options, check_seed
from dpyseg.inference.solution import solve
from dpyseg.models import DPY, HPY, MultiImageDPY, SquaredExponential
from dpyseg.preprocessing import ImageError, NormalizedCuts, Watershed, preprocess
from dpyseg.segmenting import segment
from dpyseg.storage import load

SUPERPIXELS = {"watershed": Watershed, "ncut": NormalizedCuts}

#: An image's fit, the id of each superpixel, and its entries in the summary.
Outcome = tuple[Fit, np.ndarray, dict[str, Any]]
Work = Callable[[Path, str], Outcome]


def segment_files(
    inputs: Sequence[Path],
    out: Path,
    detail: float,
    superpixels: str,
    pretrained: bool | str,
    seed: int,
    uncertainty: bool,
) -> int:
    model, method = DPY(detail=detail), SUPERPIXELS[superpixels]()
    check_seed(seed)
    settings = {
        "detail": detail,
        "superpixels": superpixels,
        "pretrained": pretrained,
        "seed": seed,
    }

    def work(path: Path, name: str) -> Outcome:
        result = segment(path, model=model, superpixels=method, pretrained=pretrained, seed=seed)
        found = {
            "segments": result.count,
            "elbo": round(result.fit.elbo, 1),
            "converged": result.fit.converged,
        }
        if uncertainty:
            for folder, values in (
                ("boundaries", result.boundary_probability),
                ("uncertainty", result.uncertainty),
            ):
                with atomically(out / folder / f"{name}.png") as file:
                    Image.fromarray(np.rint(255 * values).astype(np.uint8)).save(file, "PNG")
        return result.fit, result.assignments, found | settings

    return _each_image(inputs, out, work, "Segmented")


def label_files(model: Path, inputs: Sequence[Path], out: Path) -> int:
    saved = load(model)
    collection = saved.collection if type(saved) is Fit else saved
    if not isinstance(collection, Collection):
        raise ValueError(f"{model} holds no categories: make one with dpyseg discover")

    def work(path: Path, name: str) -> Outcome:
        fit = collection.fit(path)
        categories = fit.class_probs()[0].argmax(1)
        return (
            replace(fit, notes=[]),
            categories,
            {"model": str(model), "categories": np.unique(categories).tolist()},
        )

    return _each_image(inputs, out, work, "Labelled")


def _each_image(inputs: Sequence[Path], out: Path, work: Work, verb: str) -> int:
    """Write the results of every image that can be read."""
    images = find_images(inputs, out, result_folders(out))
    summary = _earlier_summary(out / "summary.json")
    (out / "labels").mkdir(parents=True, exist_ok=True)
    failed = 0
    try:
        for name, path in tqdm(images.items(), unit="image"):
            started = time.perf_counter()
            try:
                with warnings.catch_warnings(action="ignore", category=FitWarning):
                    fit, ids, entries = work(path, name)
            except ImageError as error:
                say(str(error))
                summary["images"][name] = {"input": str(path), "error": str(error)}
                failed += 1
                continue
            for note in fit.notes:
                say(f"{path}: warning: {note}")
            record = {"input": str(path), **_write_pictures(fit, ids, out, name), **entries}
            summary["images"][name] = record | {
                "notes": fit.notes,
                "seconds": round(time.perf_counter() - started, 3),
            }
    finally:
        write_json(out / "summary.json", summary)
    print(f"{verb} {len(images) - failed} of {len(images)} images into {out}")
    return 1 if failed else 0


def _write_pictures(fit: Fit, ids: np.ndarray, out: Path, name: str) -> dict[str, str]:
    scene = fit.data[0]
    assert scene.rgb is not None
    files = {"labels": f"labels/{name}.png", "overlay": f"overlays/{name}.jpg"}
    write_labels(out / files["labels"], scene.paint(ids.astype(np.uint16)))
    with atomically(out / files["overlay"]) as file:
        Image.fromarray(overlay(scene.rgb, ids[scene.graph.index])).save(file, "JPEG", quality=90)
    return files


def _earlier_summary(path: Path) -> dict[str, Any]:
    """Earlier runs into the same folder keep their entries, as they keep their label images."""
    try:
        summary = json.loads(path.read_bytes()) if path.exists() else {"images": {}}
        return summary | {"images": dict(summary["images"])}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} was not written by dpyseg: move it, or choose another --out"
        ) from error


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
    _earlier_summary(out / "summary.json")
    if jobs is None:  # a process takes seconds to start, and half a gigabyte
        jobs = min(os.cpu_count() or 1, 4) if len(images) >= 64 else 1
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
    )
    check_request(data, seeds, held_out)
    fits = {
        name: solve(variants[name][0], data, Options(guide=variants[name][1], seed=seed))
        for name in tqdm(models, unit="model")
    }
    table = compare(fits, seeds=seeds, held_out=held_out)
    print(json.dumps(table.records(), indent=2) if as_json else table)
    return 0
