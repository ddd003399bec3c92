"""Category discovery on SIFT Flow, scored against its classes."""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.stats import entropy
from shared import print_table

import dpyseg
from dpyseg.api.discover.methods import WORDS
from dpyseg.preprocessing import Colour, Pattern, Texture

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "hpy": {"model": "hpy"},
    "colour-and-texture": {"features": [Colour(WORDS), Texture(WORDS), Pattern(WORDS)]},
    "pretrained": {"pretrained": True},
    "pretrained-hpy": {"pretrained": True, "model": "hpy"},
}


def scores(found: Iterable[np.ndarray], truths: Iterable[Path]) -> list[str]:
    """Categories, normalised mutual information and matched accuracy, over labelled pixels."""
    table = np.zeros((256, 256))
    for categories, path in zip(found, truths, strict=True):
        np.add.at(table, (categories, np.asarray(Image.open(path))), 1)
    table = table[table[:, 1:].any(1), 1:]  # class 0 is unlabelled
    nmi = 2 - 2 * entropy(table.ravel()) / (entropy(table.sum(0)) + entropy(table.sum(1)))
    matched = table[linear_sum_assignment(table, maximize=True)].sum() / table.sum()
    return [str(len(table)), f"{nmi:.3f}", f"{matched:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("siftflow", type=Path, help="the folder with images/ and labels/")
    parser.add_argument(
        "--variants", nargs="+", choices=[*VARIANTS, "halves"], default=[*VARIANTS, "halves"]
    )
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a folder that keeps the cache between runs")
    options = parser.parse_args()
    images = sorted((options.siftflow / "images").glob("*.jpg"))
    truths = [options.siftflow / "labels" / f"{path.stem}.png" for path in images]
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        common = {"out": options.out or temporary, "jobs": options.jobs}
        for name in options.variants:
            if name == "halves":
                result = dpyseg.discover(images[::2], **common)
                rows.append(
                    [
                        "fitted on half: that half",
                        *scores(map(result.labels, result.names), truths[::2]),
                    ]
                )
                rows.append(
                    [
                        "fitted on half: the other",
                        *scores(map(result.collection.label, images[1::2]), truths[1::2]),
                    ]
                )
            else:
                result = dpyseg.discover(images, **common, **VARIANTS[name])
                rows.append([name, *scores(map(result.labels, result.names), truths)])
    print_table(["Variant", "Categories", "NMI", "Matched accuracy"], rows)


if __name__ == "__main__":
    main()
