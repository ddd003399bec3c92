"""Selecting objects by clicks and boxes, beside scikit-image's random walker and OpenCV's GrabCut.

Every method gets the same simulated person, who clicks deep inside the largest error. The peers
cannot work from one click, so they are also told that the image's frame is background, and each
click is a disc of radius 5 for them.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np
from PIL import Image
from shared import print_table, timed
from skimage.draw import disk
from skimage.segmentation import random_walker
from tqdm import tqdm

import dpyseg
from dpyseg.analysis.clicking import box_around, next_correction

MOST_CLICKS, BOX_MARGIN, QUESTIONS = 20, 0.05, 4
Points = list[tuple[int, int]]
Selector = Callable[[Points, Points], np.ndarray]


class Ours:
    def __init__(self, rgb: np.ndarray, pretrained: bool) -> None:
        self.result, self.seconds = timed(dpyseg.segment, rgb, pretrained=pretrained)

    def __call__(self, inside: Points, outside: Points) -> np.ndarray:
        return self.result.select(inside, outside).mask


def seeds(shape: tuple[int, ...], inside: Points, outside: Points) -> np.ndarray:
    """1 inside and 2 outside."""
    marks = np.pad(np.zeros((shape[0] - 2, shape[1] - 2), np.uint8), 1, constant_values=2)
    for radius in (5.5, 0.5):  # a disc never covers another click
        for value, points in ((2, outside), (1, inside)):
            for point in points:
                marks[disk(point, radius, shape=marks.shape)] = value
    return marks


def walker(rgb: np.ndarray, beta: float) -> Selector:
    def select(inside: Points, outside: Points) -> np.ndarray:
        marks = seeds(rgb.shape, inside, outside)
        return random_walker(rgb / 255, marks, beta, "bf", channel_axis=-1) == 1

    return select


def grab_cut(rgb: np.ndarray, inside: Points, outside: Points, box: tuple = ()) -> np.ndarray:
    kinds = [cv2.GC_PR_FGD if box else cv2.GC_PR_BGD, cv2.GC_FGD, cv2.GC_BGD]
    mask = np.array(kinds, np.uint8)[seeds(rgb.shape, inside, outside)]
    if box:
        mask[: box[0]] = mask[box[2] :] = mask[:, : box[1]] = mask[:, box[3] :] = cv2.GC_BGD
    cv2.setRNGSeed(0)
    cv2.grabCut(rgb, mask, None, np.zeros((1, 65)), np.zeros((1, 65)), 3, cv2.GC_INIT_WITH_MASK)
    return np.isin(mask, [cv2.GC_FGD, cv2.GC_PR_FGD])


def iou(mask: np.ndarray, truth: np.ndarray) -> float:
    return float((mask & truth).sum() / (mask | truth).sum())


def clicked(
    select: Selector, preparing: float, truth: np.ndarray
) -> tuple[list[float], list[float]]:
    """The IoU after each click, and its seconds. The first includes preparing the image."""
    mask = np.zeros_like(truth)
    points: tuple[Points, Points] = [], []
    ious, seconds = list[float](), list[float]()
    while len(ious) < MOST_CLICKS and (len(ious) < 3 or max(ious) < 0.9):
        if click := next_correction(mask, truth):
            points[not truth[click]].append(click)
        mask, own = timed(select, *points)
        ious.append(iou(mask, truth))
        seconds.append(own + preparing * (not seconds))
    return ious, seconds


def other_uses(result: dpyseg.Segmentation, truth: np.ndarray) -> list[float]:
    """The IoU from a box, and after answers at the suggested pixels or at random ones."""
    found, rng = (
        [iou(result.select(box=box_around(truth, BOX_MARGIN)).mask, truth)],
        np.random.default_rng(0),
    )
    first = next_correction(np.zeros_like(truth), truth)
    for suggested in (True, False):
        points: tuple[list, list] = [first], []
        for _ in range(QUESTIONS):
            anywhere = tuple(rng.integers(truth.shape))
            click = result.select(*points).next_click if suggested else anywhere
            points[not truth[click]].append(click)
        found.append(iou(result.select(*points).mask, truth))
    return found


def calibration(result: dpyseg.Segmentation, truth: np.ndarray) -> np.ndarray:
    """(3, 10): by tenths of `probability` after three clicks: pixels, its sum, and true ones."""
    points: tuple[Points, Points] = [], []
    mask = np.zeros_like(truth)
    for _ in range(3):
        if click := next_correction(mask, truth):
            points[not truth[click]].append(click)
        mask = (chosen := result.select(*points)).mask
    chances = chosen.probability.ravel()
    bins = (10 * chances).astype(int).clip(max=9)
    return np.stack([np.bincount(bins, x, 10) for x in (None, chances, truth.ravel())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with images/ and masks/, as Weizmann's has")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th image")
    parser.add_argument("--peers-every", type=int, default=1, help="and for the peers, of those")
    parser.add_argument("--pretrained", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    paths = sorted(options.folder.glob("masks/*.png"))[:: options.every]
    read = dpyseg.preprocessing.read_image
    cases = [
        (read(options.folder / "images" / p.name), np.array(Image.open(p)) == 255) for p in paths
    ]
    settings = {"dpyseg": False} | ({"dpyseg, pretrained": True} if options.pretrained else {})
    methods: dict[str, Callable] = {
        name: partial(Ours, pretrained=x) for name, x in settings.items()
    }
    methods["`random_walker`"] = partial(walker, beta=3000)
    methods["`grabCut`"] = lambda rgb: partial(grab_cut, rgb)
    rows, others = [], []
    for name, method in methods.items():
        clicked(method(cases[0][0]), 0, cases[0][1])  # to load and compile what it needs
        runs, plain, uses, tables = [], [], [], []
        for rgb, truth in tqdm(cases[:: 1 if name in settings else options.peers_every], name):
            select, preparing = timed(method, rgb)
            runs.append(clicked(select, preparing, truth))
            if isinstance(select, Ours):
                plain.append(select.seconds)
                uses.append(other_uses(select.result, truth))
                tables.append(calibration(select.result, truth))
        needed = [
            fmean(
                next((n for n, x in enumerate(own, 1) if x >= level), MOST_CLICKS)
                for own, _ in runs
            )
            for level in (0.85, 0.9)
        ]
        times = median(own[0] for _, own in runs), median(x for _, own in runs for x in own[1:])
        ratios = [f" ({x / median(plain):.2f} × `segment`)" if plain else "" for x in times]
        scores = *needed, fmean(own[0] for own, _ in runs)
        timings = (f"{x:.3f}{ratio}" for x, ratio in zip(times, ratios, strict=True))
        rows.append([name, str(len(runs)), *(f"{x:.2f}" for x in scores), *timings])
        if uses:
            pixels, forecast, seen = np.sum(tables, 0)
            error = np.abs(forecast - seen).sum() / pixels.sum()
            others.append([name, *(f"{x:.3f}" for x in (*np.mean(uses, 0), error))])
    boxed = fmean(iou(grab_cut(rgb, [], [], box_around(x, BOX_MARGIN)), x) for rgb, x in cases)
    header = ["Method", "Images", "Clicks to 0.85", "To 0.90", "IoU after one"]
    print_table([*header, "First click (s)", "Later ones (s)"], rows)
    header = ["Method", "IoU from a box", f"After {QUESTIONS} suggested clicks", "Random ones"]
    print_table(
        [*header, "Calibration error"], [*others, ["`grabCut`", f"{boxed:.3f}", "", "", ""]]
    )


if __name__ == "__main__":
    main()
