"""LDA, FLDA and RLDA features on Caltech-101, beside the figures of Karayev et al."""

import argparse
import resource
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import sklearn
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import SVC
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

import dpyseg
from dpyseg.api.workers import Failure, default_jobs, workers
from dpyseg.preprocessing import DenseSIFT, Picture

TRAINING = 30  # images a class
FOR_TOPICS = 5  # of them, which are the same in every split, so that no test image shapes a topic
#: At 128 and at 1,024 top topics.
PAPER = {
    "LDA": (58.7, 68.8),
    "FLDA, top layer": (61.3, 72.5),
    "FLDA, both layers": (64.2, 72.9),
    "RLDA, top layer": (66.0, 72.6),
    "RLDA, both layers": (68.3, 73.7),
}


@contextmanager
def stage(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - started:.1f} s", flush=True)


def descriptors_of(path: Path) -> np.ndarray:
    return DenseSIFT().descriptors(Picture.read(path).rgb).numpy()


def all_descriptors(paths: Sequence[Path], jobs: int) -> list[Tensor]:
    """Every model shares them. Call this before a GPU is used, while workers can still fork."""
    grids = []
    with workers(jobs=jobs) as mapper:
        for path, grid in zip(paths, mapper(descriptors_of, paths), strict=True):
            if isinstance(grid, Failure):
                raise SystemExit(grid.message(path, path.name))
            grids.append(torch.from_numpy(grid))
    return grids


def features_of(extractor: dpyseg.Extractor, grids: Sequence[Tensor]) -> list[Tensor]:
    """For each layer, one row for each image, on the extractor's device."""
    widths = [21 * size for size in extractor.sizes]
    features = np.empty((len(grids), sum(widths)), np.float32)
    for number, grid in enumerate(tqdm(grids, mininterval=30, delay=30)):
        features[number] = extractor.from_descriptors(grid)
    return list(torch.from_numpy(features).to(extractor.layers[0].device).split(widths, 1))


def training_images(classes: np.ndarray, seed: int) -> np.ndarray:
    rng, train = np.random.default_rng(seed), np.zeros(len(classes), bool)
    for own in (np.flatnonzero(classes == number) for number in np.unique(classes)):
        train[[*own[:FOR_TOPICS], *rng.permutation(own[FOR_TOPICS:])[: TRAINING - FOR_TOPICS]]] = 1
    return train


def kernel_of(features: Tensor, train: np.ndarray) -> np.ndarray:
    """(images, training images): the cosines between standardised features."""
    rows = torch.from_numpy(np.flatnonzero(train)).to(features.device)
    seen = features[rows]
    mean = seen.mean(0)
    spread = seen.sub_(mean).square_().mean(0).sqrt()
    scaled = (features - mean).div_(torch.where(spread > 0, spread, 1))
    F.normalize(scaled, out=scaled)
    return (scaled @ scaled[rows].T).cpu().double().numpy()


def accuracy(kernel: np.ndarray, classes: np.ndarray, train: np.ndarray, jobs: int) -> float:
    """The mean per-class accuracy of one-against-all linear SVMs on one split."""
    seen, unseen = kernel[train], kernel[~train]

    def solve(number: int) -> np.ndarray:
        with sklearn.config_context(assume_finite=True):  # checking takes longer than fitting
            svm = SVC(C=10, kernel="precomputed").fit(seen, classes[train] == number)
        weights = np.zeros(len(seen))
        weights[svm.support_] = svm.dual_coef_[0]
        return np.append(weights, svm.intercept_)

    with ThreadPoolExecutor(jobs) as threads:  # libsvm releases the GIL
        solutions = np.stack(list(threads.map(solve, np.unique(classes))), 1)
    predicted = (unseen @ solutions[:-1] + solutions[-1]).argmax(1)
    return 100 * balanced_accuracy_score(classes[~train], predicted)


def accuracies(layers: Sequence[Tensor], classes: np.ndarray, splits: int, jobs: int) -> np.ndarray:
    """(layers, splits): with the top layer alone, and then with each lower one added."""
    scores = np.empty((len(layers), splits))
    for seed in range(splits):
        train = training_images(classes, seed)
        total = np.zeros((len(train), train.sum()))
        for number, features in enumerate(reversed(layers)):
            total += kernel_of(features, train)
            scores[number, seed] = accuracy(total / (number + 1), classes, train, jobs)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder of images for each class")
    parser.add_argument("--topics", type=int, choices=(128, 1024), default=128, help="at the top")
    models = ("RLDA", "FLDA", "LDA")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--step", type=int, default=1, help="descriptors between documents")
    parser.add_argument("--documents", type=int, help="from which the topics are learned")
    parser.add_argument("--svi-steps", type=int, help="in which they are learned")
    parser.add_argument("--splits", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, help="cores for SIFT and the SVMs; by default up to 16")
    options = parser.parse_args()
    groups = [sorted(each.glob("*.jpg")) for each in sorted(options.folder.glob("*/"))]
    if len(groups) < 2 or min(map(len, groups)) <= TRAINING:
        parser.error(f"{options.folder} needs folders of over {TRAINING} JPEG images each")
    paths = [path for group in groups for path in group]
    classes = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    jobs = options.jobs or default_jobs(len(paths), 16)
    with stage(f"SIFT of {len(paths):,} images in {len(groups)} classes, {jobs} at a time"):
        grids = all_descriptors(paths, jobs)
    for model in options.models:
        with stage(f"{model}, learning on {options.device}"):
            extractor = dpyseg.learn_features(
                [path for group in groups for path in group[:FOR_TOPICS]],
                topics=options.topics if model == "LDA" else (128, options.topics),
                method="feed-forward" if model == "FLDA" else "svi",
                steps=options.svi_steps,
                documents=options.documents,
                device=options.device,
            )
        with stage(f"{model}, features"):
            layers = features_of(replace(extractor, step=options.step), grids)
        with stage(f"{model}, SVMs"):
            rows = accuracies(layers, classes, options.splits, jobs)
        names = [model] if model == "LDA" else [f"{model}, top layer", f"{model}, both layers"]
        for name, scores in zip(names, rows, strict=True):
            measured = f"{scores.mean():.1f} ± {scores.std():.1f}"
            paper = PAPER[name][options.topics > 128]
            print(f"| {name} | {options.topics:,} | {measured} | paper: {paper} |", flush=True)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
