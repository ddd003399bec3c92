"""What `dpyseg features` does. Each function takes its options by name, and returns the status."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dpyseg.api.features.extractor import Extractor
from dpyseg.api.features.learning import learn_features
from dpyseg.api.files.damage import FormatError
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.seals import is_sealed, sealed
from dpyseg.api.files.sources import located
from dpyseg.api.files.writing import atomically, check_output, say
from dpyseg.api.loading import load
from dpyseg.api.workers import Failure, attempt
from dpyseg.models import RLDA
from dpyseg.preprocessing import ImageError

FEATURES = "features.npz"  # the role that the seal of a file of features names
MOST_IMAGES = 2000  # that shape the topics, spread evenly over those given


def fit_files(
    inputs: Sequence[Path], out: Path, topics: Sequence[int], method: str, **options: Any
) -> int:
    RLDA(tuple(topics))
    paths = [*map(located, find_images(inputs))]
    check_output(out, paths, _holds_topics)
    paths = paths[:: -(-len(paths) // MOST_IMAGES)]
    errors: list[ImageError] = []
    try:
        options |= {"topics": topics, "method": method, "on_error": errors.append}
        extractor = learn_features(paths, **options)
    finally:
        for error in errors:
            say(str(error))
    check_output(out, [], _holds_topics)  # again, because the work may have taken hours
    extractor.save(out)
    sizes = " + ".join(map(str, topics))
    print(f"Learned {sizes} topics from {len(paths) - len(errors)} images into {out}")
    return int(bool(errors))


def extract_files(
    model: Path, inputs: Sequence[Path], out: Path, step: int | None, device: str
) -> int:
    saved = load(model)
    extractor = getattr(saved, "extractor", saved)
    if not isinstance(extractor, Extractor):
        raise ValueError(f"{model} holds no topics: make one with dpyseg features fit")
    extractor = replace(extractor, step=extractor.step if step is None else step).to(device)
    paths = [*map(located, find_images(inputs))]
    check_output(out, [model, *paths], _holds_features)
    rows = {}
    for path in tqdm(paths, unit="image"):
        if isinstance(row := attempt(extractor, path), Failure):
            say(row.message(path, path.name))
        else:
            rows[path] = row
    if not rows:
        raise ValueError("none of the images could be read")
    content = io.BytesIO()
    np.savez(content, features=np.stack(list(rows.values())), paths=list(map(str, rows)))
    check_output(out, [], _holds_features)
    with atomically(out) as file:
        file.write(sealed(content.getvalue(), FEATURES))
    print(f"Described {len(rows)} of {len(paths)} images into {out}")
    return int(len(rows) < len(paths))


def _holds_topics(path: Path) -> bool:
    if path.is_file() and not path.is_symlink():
        with suppress(FormatError):
            return isinstance(load(path), Extractor)
    return False


def _holds_features(path: Path) -> bool:
    return is_sealed(path, FEATURES)
