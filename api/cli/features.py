"""What `dpyseg features` does. Each function takes its options by name, and returns the status."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dpyseg.api.features.extractor import Extractor
from dpyseg.api.features.learning import learn_features
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.writing import atomically, check_output_file, say
from dpyseg.api.loading import load
from dpyseg.models import RLDA
from dpyseg.preprocessing import ImageError

MOST_IMAGES = 2000  # that shape the topics, spread evenly over those given


def fit_files(
    inputs: Sequence[Path], out: Path, topics: Sequence[int], method: str, **options: Any
) -> int:
    RLDA(tuple(topics))
    paths = list(find_images(inputs).values())
    check_output_file(out, paths)
    paths = paths[:: -(-len(paths) // MOST_IMAGES)]
    errors: list[ImageError] = []
    try:
        options |= {"topics": topics, "method": method, "on_error": errors.append}
        extractor = learn_features(paths, **options)
    finally:
        for error in errors:
            say(str(error))
    extractor.save(out)
    sizes = " + ".join(map(str, topics))
    print(f"Learned {sizes} topics from {len(paths) - len(errors)} images into {out}")
    return int(bool(errors))


def extract_files(model: Path, inputs: Sequence[Path], out: Path, step: int, device: str) -> int:
    saved = load(model)
    extractor = getattr(saved, "extractor", saved)
    if not isinstance(extractor, Extractor):
        raise ValueError(f"{model} holds no topics: make one with dpyseg features fit")
    extractor = replace(extractor, step=step).to(device)
    paths = list(find_images(inputs).values())
    check_output_file(out, [model, *paths])
    rows = {}
    for path in tqdm(paths, unit="image"):
        try:
            rows[path] = extractor(path)
        except ImageError as error:
            say(str(error))
    if not rows:
        raise ValueError("none of the images could be read")
    with atomically(out) as file:
        np.savez(file, features=np.stack(list(rows.values())), paths=list(map(str, rows)))
    print(f"Described {len(rows)} of {len(paths)} images into {out}")
    return int(len(rows) < len(paths))
