"""Learn from half of the Outex texture mosaics, and score the other half before and after.

python benchmarks/learning.py OUTEX_FOLDER
"""

import argparse
import warnings
from pathlib import Path

from shared import RegionScores, timed

import dpyseg
from dpyseg.analysis.evaluation import read_segmentations
from dpyseg.models import DPY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outex", type=Path, help="the folder with images/ and labels/")
    folder = parser.parse_args().outex
    images = sorted((folder / "images").glob("*.png"))
    if len(images) < 2:
        raise SystemExit(f"{folder}: fewer than two images in images/")
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    first, second = images[: len(images) // 2], images[len(images) // 2 :]
    scores = RegionScores()
    for half, seen, unseen in (("Second", first, second), ("First", second, first)):
        learned, seconds = timed(dpyseg.learn, seen, [folder / "labels" / p.name for p in seen])
        print(f"Learned from {len(seen)} images in {seconds:.0f} s: {learned}\n")
        for path in unseen:
            truth = read_segmentations(folder / "labels" / path.name)
            for name, model in (("default", DPY()), ("learned from the other", learned)):
                scores.add(f"{half} half, {name}", dpyseg.segment(path, model=model).labels, truth)
    scores.print(scores.names)


if __name__ == "__main__":
    main()
