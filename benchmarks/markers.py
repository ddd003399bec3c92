"""Spreading one dab in each of a person's segments, beside scikit-image's seeded methods."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, median

import numpy as np
from shared import bsds_examples, bsds_parser, print_table, timed
from skimage import filters, segmentation

import dpyseg
from dpyseg.analysis.clicking import dabs
from dpyseg.preprocessing import Picture, read_image

METHODS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "`segment(markers=, exhaustive=True)`": (
        lambda rgb, marks: dpyseg.segment(rgb, markers=marks, exhaustive=True).labels
    ),
    "`segment(markers=)`": lambda rgb, marks: dpyseg.segment(rgb, markers=marks).labels,
    "`watershed` on dpyseg's contours": (
        lambda rgb, marks: segmentation.watershed(Picture.read(rgb).contours, marks)
    ),
    "`watershed` on the colour gradient": lambda rgb, marks: segmentation.watershed(
        filters.gaussian(np.linalg.norm(filters.sobel(rgb / 255, axis=(0, 1)), axis=2)), marks
    ),
    "`random_walker`": lambda rgb, marks: segmentation.random_walker(
        rgb / 255, marks, 1000, "bf", channel_axis=-1
    ),
}


def main() -> None:
    results = defaultdict(list)
    for path, people in bsds_examples(bsds_parser(__doc__).parse_args()):
        rgb, truth = read_image(path), people[0].astype(int)
        marks = dabs(truth, least=0.005).astype(int)
        for name, method in METHODS.items():
            with warnings.catch_warnings(action="ignore"):
                labels, seconds = timed(method, rgb, marks)
            ids = np.unique(marks[marks > 0])
            ious = [
                ((labels == k) & (truth == k)).sum() / ((labels == k) | (truth == k)).sum()
                for k in ids
            ]
            results[name].append(((labels == truth).mean(), fmean(ious), seconds))
    rows = []
    for name, own in results.items():
        right, iou, times = zip(*own, strict=True)
        rows.append([name, f"{fmean(right):.3f}", f"{fmean(iou):.3f}", f"{median(times):.2f}"])
    print_table(["Method", "Pixels right", "Mean IoU", "Seconds"], rows)


if __name__ == "__main__":
    main()
