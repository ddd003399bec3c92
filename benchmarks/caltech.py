"""LDA, FLDA and RLDA features on Caltech-101, beside the figures of Karayev et al."""

import argparse
import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
from shared import print_table
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC
from tqdm import tqdm

import dpyseg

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


def accuracy(layers: list[np.ndarray], classes: np.ndarray, seed: int) -> float:
    """The mean per-class accuracy of one-against-all linear SVMs on one random split."""
    rng, train = np.random.default_rng(seed), np.zeros(len(classes), bool)
    for own in (np.flatnonzero(classes == number) for number in np.unique(classes)):
        train[[*own[:FOR_TOPICS], *rng.permutation(own[FOR_TOPICS:])[: TRAINING - FOR_TOPICS]]] = 1
    scaled = [normalize(StandardScaler().fit(x[train]).transform(x)) for x in layers]
    kernel = np.mean([x @ x[train].T for x in scaled], 0, dtype=float)
    seen, unseen, margins = kernel[train], kernel[~train], []
    for number in np.unique(classes):
        svm = SVC(C=10, kernel="precomputed").fit(seen, classes[train] == number)
        margins.append(svm.decision_function(unseen))
    return 100 * balanced_accuracy_score(classes[~train], np.argmax(margins, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder of images for each class")
    parser.add_argument("--topics", type=int, choices=(128, 1024), default=128, help="at the top")
    parser.add_argument("--models", nargs="+", default=("LDA", "FLDA", "RLDA"))
    parser.add_argument("--step", type=int, default=1, help="descriptors between documents")
    parser.add_argument("--splits", type=int, default=8)
    options = parser.parse_args()
    groups = [sorted(each.glob("*.jpg")) for each in sorted(options.folder.glob("*/"))]
    paths = [path for group in groups for path in group]
    classes = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    rows = []
    for model in options.models:
        extractor = dpyseg.learn_features(
            [path for group in groups for path in group[:FOR_TOPICS]],
            topics=options.topics if model == "LDA" else (128, options.topics),
            method="feed-forward" if model == "FLDA" else "svi",
        )
        extractor = replace(extractor, step=options.step)
        features = extractor.transform(tqdm(paths, model, mininterval=30))
        bottom, top = np.split(features, [21 * extractor.sizes[0]], axis=1)
        variants = {f"{model}, top layer": [top], f"{model}, both layers": [bottom, top]}
        for name, layers in ({model: [bottom]} if model == "LDA" else variants).items():
            scores = [accuracy(layers, classes, seed) for seed in range(options.splits)]
            measured = f"{np.mean(scores):.1f} ± {np.std(scores):.1f}"
            rows.append([name, measured, str(PAPER[name][options.topics > 128])])
    print_table([f"{options.topics} top topics", "Accuracy", "Paper"], rows)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
