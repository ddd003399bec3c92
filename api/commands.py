"""What `dpyseg segment` and `dpyseg compare` do."""

import json
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from dpyseg.analysis.comparison import Comparison, check_request, compare
from dpyseg.analysis.pictures import overlay
from dpyseg.files import atomically, find_images
from dpyseg.fitting import FitWarning
from dpyseg.guides import ThesisGuide
from dpyseg.inference.options import Options, check_seed
from dpyseg.inference.solution import solve
from dpyseg.models import DPY, HPY, MultiImageDPY, SquaredExponential
from dpyseg.preprocessing import ImageError, NormalizedCuts, Watershed, preprocess
from dpyseg.segmenting import Segmentation, segment

SUPERPIXELS = {"watershed": Watershed(), "ncut": NormalizedCuts()}


def segment_files(
    inputs: Sequence[Path], out: Path, detail: float, superpixels: str, seed: int
) -> int:
    """Segment every image that can be read. Returns the exit status."""
    model = DPY(detail=detail)
    check_seed(seed)
    folders = [out / "labels", out / "overlays"]
    images = find_images(inputs, skip=[out, *folders])
    for path in images.values():
        if any(path.resolve().is_relative_to(folder.resolve()) for folder in folders):
            raise ValueError(f"{path} lies where results are written: choose another --out")
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)

    settings = {"detail": detail, "superpixels": superpixels, "seed": seed}
    records: dict[str, dict[str, Any]] = {}
    try:
        for name, path in tqdm(images.items(), unit="image"):
            started = time.perf_counter()
            try:
                with warnings.catch_warnings(action="ignore", category=FitWarning):
                    result = segment(
                        path, model=model, superpixels=SUPERPIXELS[superpixels], seed=seed
                    )
            except ImageError as error:
                tqdm.write(f"dpyseg: {error}", file=sys.stderr)
                records[name] = {"input": str(path), "error": str(error)}
                continue
            for note in result.fit.notes:
                tqdm.write(f"dpyseg: {path}: warning: {note}", file=sys.stderr)
            record = {"input": str(path), **_write_result(result, out, name), **settings}
            records[name] = record | {"seconds": round(time.perf_counter() - started, 3)}
    finally:
        _update_summary(out / "summary.json", records)
    failed = sum("error" in record for record in records.values())
    print(f"Segmented {len(records) - failed} of {len(records)} images into {out}")
    return 1 if failed else 0


def _write_result(result: Segmentation, out: Path, name: str) -> dict[str, Any]:
    scene = result.fit.data[0]
    assert scene.rgb is not None
    files = {"labels": f"labels/{name}.png", "overlay": f"overlays/{name}.jpg"}
    with atomically(out / files["labels"]) as file:
        Image.fromarray(result.labels.astype(np.uint16)).save(file, "PNG", compress_level=3)
    with atomically(out / files["overlay"]) as file:
        picture = overlay(scene.rgb, result.assignments[scene.graph.index])
        Image.fromarray(picture).save(file, "JPEG", quality=90)
    fit = result.fit
    return files | {
        "segments": result.count,
        "elbo": round(fit.elbo, 1),
        "converged": fit.converged,
        "notes": fit.notes,
    }


def _update_summary(path: Path, records: dict[str, dict[str, Any]]) -> None:
    """Earlier runs into the same folder keep their entries, as they keep their label images."""
    try:
        earlier = dict(json.loads(path.read_bytes())["images"]) if path.exists() else {}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a summary that dpyseg wrote, and was left as it is"
        ) from error
    with atomically(path) as file:
        file.write(json.dumps({"images": earlier | records}, indent=2).encode())


def compare_files(
    inputs: Sequence[Path],
    names: Sequence[str],
    detail: float,
    superpixels: str,
    seed: int,
    seeds: int,
    held_out: str | None,
) -> Comparison:
    variants: dict[str, Any] = {
        "dpy": (DPY(detail=detail), None),
        "hpy": (HPY(detail=detail), None),
        "multi-image-dpy": (MultiImageDPY(detail=detail), None),
        "distance-dpy": (DPY(detail=detail, kernel=SquaredExponential()), None),
        "thesis-guide": (DPY(detail=detail, kernel=SquaredExponential()), ThesisGuide),
    }
    check_seed(seed)
    data = preprocess(find_images(inputs).values(), superpixels=SUPERPIXELS[superpixels], seed=seed)
    check_request(data, seeds, held_out)
    fits = {
        name: solve(variants[name][0], data, Options(guide=variants[name][1], seed=seed))
        for name in tqdm(names, unit="model")
    }
    return compare(fits, seeds=seeds, held_out=held_out)
