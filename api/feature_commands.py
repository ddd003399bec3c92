"""What `dpyseg features` does. Each function takes its options by name, and returns the status."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dpyseg.extractor import Extractor
from dpyseg.files import atomically, check_output_file, say
from dpyseg.finding import find_images
from dpyseg.models import RLDA
from dpyseg.preprocessing import ImageError, Picture
from dpyseg.storage import load
from dpyseg.topics import learn_features

MOST_IMAGES = 2000  # that shape the topics, spread evenly over those given


def fit_files(
    inputs: Sequence[Path], out: Path, topics: Sequence[int], method: str, **options: Any
) -> int:
    RLDA(tuple(topics))
    paths = list(find_images(inputs).values())
    check_output_file(out, paths)
    paths = paths[:: -(-len(paths) // MOST_IMAGES)]
    readable = [path for path, _ in _each(Picture.read, paths)]
    extractor = learn_features(readable, topics=topics, method=method, **options)
    extractor.save(out)
    print(f"Learned {' + '.join(map(str, topics))} topics from {len(readable)} images into {out}")
    return int(len(readable) < len(paths))


def extract_files(model: Path, inputs: Sequence[Path], out: Path, step: int, device: str) -> int:
    saved = load(model)
    extractor = getattr(saved, "extractor", saved)
    if not isinstance(extractor, Extractor):
        raise ValueError(f"{model} holds no topics: make one with dpyseg features fit")
    extractor = replace(extractor, step=step).to(device)
    paths = list(find_images(inputs).values())
    check_output_file(out, [model, *paths])
    rows = dict(_each(extractor, paths))
    with atomically(out) as file:
        np.savez(file, features=np.stack(list(rows.values())), paths=list(map(str, rows)))
    print(f"Described {len(rows)} of {len(paths)} images into {out}")
    return int(len(rows) < len(paths))


def _each(work: Callable[[Path], Any], paths: Sequence[Path]) -> Iterator[tuple[Path, Any]]:
    failed = 0
    for path in tqdm(paths, unit="image"):
        try:
            yield path, work(path)
        except ImageError as error:
            say(str(error))
            failed += 1
    if failed == len(paths):
        raise ValueError("none of the images could be read")
