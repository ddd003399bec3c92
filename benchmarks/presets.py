"""Each preset on images that no network has seen, beside scikit-image's `felzenszwalb`."""

import argparse
import statistics
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image
from scipy.optimize import linear_sum_assignment
from shared import print_table, timed
from skimage.segmentation import felzenszwalb
from sklearn.decomposition import PCA
from sklearn.metrics import normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix

import dpyseg
from dpyseg.analysis.metrics import agreement, pool
from dpyseg.preprocessing.images.reading import read_pixels

SCALES, SIGMAS = (30, 100, 300, 1000, 3000, 10_000), (0.0, 0.8)


def things() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each image of 1,000² pixels, with its name and its true labels."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices((1000, 1000))
    within = np.hypot(rows % 100 - 50, columns % 100 - 50) < 25
    cases = {
        "100 discs": (np.where(within, 200, 30), (rows // 100 * 10 + columns // 100 + 1) * within)
    }
    for side in (10, 30):
        fields = rows * side // 1000 * side + columns * side // 1000
        cases[f"{side**2} fields"] = rng.integers(0, 256, (side**2, 3))[fields], fields
    for (name, (image, truth)), noise in product(cases.items(), (0, 15)):
        noisy = (image + rng.normal(0, noise, image.shape)).clip(0, 255).astype(np.uint8)
        yield name + f", noise {noise}" * bool(noise), noisy, truth


def thing_rows() -> Iterator[list[str]]:
    for name, image, truth in things():
        found = [dpyseg.segment(image, preset=preset).labels for preset in ("photo", "bands")]
        found.append(felzenszwalb(image, 300, 0, 100))
        yield [name, *(f"{agreement(x, truth).covering:.3f} ({x.max() + 1})" for x in found)]


def texture_rows(outex: Path) -> Iterator[list[str]]:
    paths = sorted((outex / "images").glob("*.png"))
    truths = [np.array(Image.open(outex / "labels" / path.name)) for path in paths]
    for preset in ("photo", "texture"):
        found = [dpyseg.segment(path, preset=preset).labels for path in paths]
        scores = [[agreement(*pair)] for pair in zip(found, truths, strict=True)]
        yield [f"`{preset}`", *(f"{x:.3f}" for x in pool(scores)), f"{pool(scores[1::2])[0]:.3f}"]


def class_scores(labels: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """NMI and matched accuracy, over the labelled pixels."""
    pairs = truth[truth > 0], labels[truth > 0]
    table = contingency_matrix(*pairs)
    matched = table[linear_sum_assignment(table, maximize=True)].sum() / table.sum()
    return normalized_mutual_info_score(*pairs), matched


def band_rows(folder: Path) -> Iterator[list[str]]:
    for name, use in (("indian-pines", None), ("sentinel2", None), ("sentinel2", "2-4,8")):
        pixels = read_pixels(dpyseg.Bands(folder / f"{name}.tif", use))
        truth = np.array(Image.open(folder / f"{name}-labels.png"))
        assert pixels.samples is not None
        values = pixels.samples.reshape(truth.size, -1).astype(float)
        leading = PCA(min(8, values.shape[1])).fit_transform(values / values.std(0))
        planes = leading.reshape(*truth.shape, -1) / leading.std()
        rivals = [felzenszwalb(planes, *own, 20) for own in product(SCALES, SIGMAS)]
        best = max(class_scores(labels, truth) for labels in rivals)
        scores = *class_scores(dpyseg.segment(pixels).labels, truth), *best
        yield [name + f", bands {use}" * bool(use), *(f"{x:.3f}" for x in scores)]


def time_rows(outex: Path, bands: Path) -> Iterator[list[str]]:
    cases = {
        "A photograph": (skimage.data.coffee(), "photo"),
        "Indian Pines": (bands / "indian-pines.tif", "bands"),
        "A mosaic of 512² pixels": (outex / "images" / "000.png", "texture"),
    }
    for name, (image, preset) in cases.items():
        runs = [
            timed(lambda x, p: dpyseg.segment(x, preset=p).labels, image, preset) for _ in range(5)
        ]
        yield [name, f"`{preset}`", f"{statistics.median(seconds for _, seconds in runs):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outex", type=Path, help="the folder with images/ and labels/")
    parser.add_argument("bands", type=Path, help="the folder with the scenes and their labels")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_table(["Image", "`photo`", "`bands`", "`felzenszwalb`"], thing_rows())
    header = ["Preset", "Covering ↑", "PRI ↑", "VI ↓", "Covering of the untuned half"]
    print_table(header, texture_rows(options.outex))
    header = ["Scene", "NMI ↑", "Matched accuracy ↑", "`felzenszwalb`: NMI", "Its accuracy"]
    print_table(header, band_rows(options.bands))
    print_table(["Image", "Preset", "Seconds"], time_rows(options.outex, options.bands))


if __name__ == "__main__":
    main()
