"""Learn the default hyperparameters of `DPY` from the `train` split of BSDS500, and print them.

    python training/learn_defaults.py BSDS500_FOLDER

The folder holds `images/train` and `groundTruth/train`. Copy the values into `models/`, and learn
them again whenever the contour network changes.

The network was trained on these images, and its contours are better on them than on any other. So
each is shown in a form that it has not seen: alternately turned by 90 degrees, and turned by 180
degrees with its colour channels reversed.
"""

import argparse
from pathlib import Path

import numpy as np

import dpyseg
from dpyseg.analysis.evaluation import read_segmentations


def disguised(number: int, rgb: np.ndarray, people: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An (H, W, 3) image and its (P, H, W) truth, turned alike."""
    turns = 1 + number % 2
    rgb = rgb[..., ::-1] if turns == 2 else rgb
    return np.rot90(rgb, turns).copy(), np.rot90(people, turns, axes=(1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds500", type=Path, help="the folder with images/ and groundTruth/")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    paths = sorted((options.bsds500 / "images/train").glob("*.jpg"))
    if not paths:
        raise SystemExit(f"{options.bsds500}: no images in images/train")
    pairs = []
    for number, path in enumerate(paths):
        people = read_segmentations(options.bsds500 / "groundTruth/train" / f"{path.stem}.mat")
        pairs.append(disguised(number, dpyseg.preprocessing.read_image(path), np.stack(people)))
    images, truths = zip(*pairs, strict=True)
    model = dpyseg.learn(images, truths, seed=options.seed)
    for name in ("sticks", "kernel", "feature_weights", "borders"):
        print(f"{name} = {getattr(model, name)!r}")


if __name__ == "__main__":
    main()
