"""What the benchmarks have in common."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from skimage import graph, segmentation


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


def skimage_normalized_cuts(rgb: np.ndarray) -> np.ndarray:
    """The comparable pipeline in scikit-image."""
    superpixels = segmentation.slic(rgb, n_segments=400, compactness=30, start_label=1)
    regions = graph.rag_mean_color(rgb, superpixels, mode="similarity")
    return graph.cut_normalized(superpixels, regions, rng=0)


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def run_command(*arguments: str | Path) -> tuple[float, float]:
    """The seconds that `dpyseg` takes, and the peak megabytes of all its processes together."""
    command = [Path(sys.executable).with_name("dpyseg"), *arguments]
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
