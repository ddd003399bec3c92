"""Classes that are taught by dabs on 24 images of SIFT Flow, and the intervals of their cover."""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from shared import print_table, timed
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

import dpyseg
from dpyseg.analysis.clicking import dabs
from dpyseg.preprocessing import read_image

MARKED_IMAGES = 24
Labels = Mapping[str, np.ndarray]


def confusions(found: Callable[[str], np.ndarray], truths: Labels) -> np.ndarray:
    """(images, true id, found id), without the unlabelled pixels."""
    pairs = ((256 * own.astype(int) + found(name))[own > 0] for name, own in truths.items())
    return np.stack([np.bincount(x, minlength=256**2).reshape(256, 256) for x in pairs])


def scores(tables: np.ndarray, ids: np.ndarray) -> list[str]:
    table = tables.sum(0)
    iou = table.diagonal() / np.maximum(table.sum(0) + table.sum(1) - table.diagonal(), 1)
    errors = np.abs(tables.sum(1) - tables.sum(2)).sum(1) / 2 / tables.sum((1, 2))
    return [f"{x:.3f}" for x in (table.trace() / table.sum(), iou[ids].mean(), errors.mean())]


def intervals(cover: pd.DataFrame, truths: Labels) -> list[str]:
    """Over the classes that are present or predicted: how often they hold, and their mean width.

    The true share is taken once of the labelled pixels, and once of all.
    """
    rows = cover[cover["image"].isin(truths.keys())]
    areas = {name: np.bincount(own.ravel(), minlength=256) for name, own in truths.items()}
    counts = np.stack([areas[name] for name in rows["image"]])
    own = counts[np.arange(len(rows)), rows["id"]]
    counted = (own > 0) | (rows["share"] > 0)
    shares = own / counts[:, 1:].sum(1), own / counts.sum(1)
    held = [((rows["low"] <= x) & (x <= rows["high"]))[counted].mean() for x in shares]
    return [f"{held[0]:.1%} ({held[1]:.1%})", f"{(rows['high'] - rows['low'])[counted].mean():.2f}"]


def forest(images: Mapping[str, Path], marks: Labels) -> Callable[[str], np.ndarray]:
    """As ilastik and scikit-image's trainable segmentation do it."""

    def described(name: str) -> np.ndarray:
        return multiscale_basic_features(read_image(images[name]), channel_axis=-1)

    rows = np.concatenate([described(name)[own > 0] for name, own in marks.items()])
    ids = np.concatenate([own[own > 0] for own in marks.values()])
    trees = RandomForestClassifier(50, n_jobs=2, random_state=0).fit(rows, ids)
    return lambda name: trees.predict((x := described(name)).reshape(-1, x.shape[2])).reshape(
        x.shape[:2]
    )


def as_categories(truths: Labels, tables: np.ndarray) -> Labels:
    """The truth with each class as 1 more than the category that most of it falls into."""
    ids = np.append(0, 1 + tables.sum(0).argmax(1)[1:])
    return {name: ids[own] for name, own in truths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("siftflow", type=Path, help="the folder with images/ and labels/")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--forest", action="store_true", help="also run a random forest")
    parser.add_argument("--firsts", type=int, nargs="+", default=[0], help="to mark, in each run")
    parser.add_argument("--jobs", type=int, default=2)
    options, rows = parser.parse_args(), []
    images = {path.stem: path for path in sorted((options.siftflow / "images").glob("*.jpg"))}
    truths: Labels = {
        n: np.array(Image.open(options.siftflow / "labels" / f"{n}.png")) for n in images
    }
    truths = {name: own for name, own in truths.items() if own.any()}
    common: dict[str, Any] = {"pretrained": options.pretrained, "jobs": options.jobs}
    with tempfile.TemporaryDirectory() as out:
        for first in options.firsts:  # all but the first of these find the regions in the cache
            marked = [*images][first :: len(images) // MARKED_IMAGES]
            marks = {name: dabs(truths[name]) for name in marked if name in truths}
            others = {name: own for name, own in truths.items() if name not in marks}
            taught, seconds = timed(dpyseg.teach, images, marks, out=Path(out, "taught"), **common)
            ids = taught.collection.ids
            own = *scores(confusions(taught.labels, others), ids), *intervals(taught.cover, others)
            rows.append([f"`teach`, marking from image {first}", *own, f"{seconds:.0f}"])
            if options.forest and first == options.firsts[0]:
                tables, seconds = timed(
                    lambda m, o: confusions(forest(images, m), o), marks, others
                )
                rows.append(["Random forest", *scores(tables, ids), "", "", f"{seconds:.0f}"])
        found, seconds = timed(dpyseg.discover, images, out=Path(out, "found"), **common)
        truths = as_categories(truths, confusions(found.labels, truths))
        held = intervals(found.cover.assign(id=found.cover["id"] + 1), truths)
        rows.append(["`discover`", "", "", "", *held, f"{seconds:.0f}"])
    header = ["Method", "Accuracy ↑", "Mean IoU ↑", "Cover error ↓", "Intervals that hold"]
    print_table([*header, "Mean width", "Seconds"], rows)


if __name__ == "__main__":
    main()
