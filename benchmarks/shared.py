"""What the benchmarks have in common."""

import argparse
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from skimage import graph, segmentation
from tqdm import tqdm

from dpyseg import FitWarning
from dpyseg.analysis.evaluation import read_segmentations
from dpyseg.analysis.metrics import agreement, pool


def bsds_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("bsds500", type=Path, help="the folder with images/ and groundTruth/")
    parser.add_argument("--split", default="val")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th image")
    return parser


def bsds_images(options: argparse.Namespace) -> list[Path]:
    images = sorted((options.bsds500 / "images" / options.split).glob("*.jpg"))
    if not images:
        raise SystemExit(f"{options.bsds500}: no images in images/{options.split}")
    return images[:: options.every]


def bsds_examples(options: argparse.Namespace) -> Iterator[tuple[Path, list[np.ndarray]]]:
    """Each image, with the segmentations that people made of it."""
    warnings.simplefilter("ignore", FitWarning)
    truths = options.bsds500 / "groundTruth" / options.split
    for path in tqdm(bsds_images(options), mininterval=10):
        yield path, read_segmentations(truths / f"{path.stem}.mat")


class RegionScores:
    """Covering, PRI and VI of several methods, pooled over images."""

    def __init__(self) -> None:
        self._scores: dict[str, list[Any]] = defaultdict(list)
        self._segments: dict[str, list[int]] = defaultdict(list)

    @property
    def names(self) -> list[str]:
        return list(self._scores)

    def add(self, name: str, labels: np.ndarray, people: Sequence[np.ndarray]) -> None:
        self._scores[name].append([agreement(labels, person) for person in people])
        self._segments[name].append(len(np.unique(labels)))

    def covering(self, name: str) -> float:
        return pool(self._scores[name]).covering

    def keep_best(self, prefix: str) -> None:
        """Of the methods whose names start with `prefix`, keep the one with the best covering."""
        settings = sorted((n for n in self.names if n.startswith(prefix)), key=self.covering)
        for name in settings[:-1]:
            del self._scores[name], self._segments[name]

    def print(self, names: Iterable[str]) -> None:
        rows = (
            [n, *(f"{x:.3f}" for x in pool(self._scores[n])), f"{np.mean(self._segments[n]):.1f}"]
            for n in names
        )
        print_table(["Method", "Covering ↑", "PRI ↑", "VI ↓", "Segments"], rows)


def skimage_normalized_cuts(rgb: np.ndarray) -> np.ndarray:
    """The comparable pipeline in scikit-image."""
    superpixels = segmentation.slic(rgb, n_segments=400, compactness=30, start_label=1)
    regions = graph.rag_mean_color(rgb, superpixels, mode="similarity")
    return graph.cut_normalized(superpixels, regions, rng=0)


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def run_command(*arguments: str | Path) -> tuple[float, float]:
    return run_process(Path(sys.executable).with_name("dpyseg"), *arguments)


def run_process(*command: str | Path) -> tuple[float, float]:
    """The seconds that a command takes, and the peak megabytes of all its processes together."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):  # a process may end while it is measured
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(True)]))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak / 1e6


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")
    print()
