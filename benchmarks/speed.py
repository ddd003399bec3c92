"""Time per image beside scikit-image, in Python and through the command line."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from shared import (
    bsds_images,
    bsds_parser,
    print_table,
    run_command,
    skimage_normalized_cuts,
    timed,
)
from skimage.segmentation import felzenszwalb

import dpyseg
from dpyseg.preprocessing import NormalizedCuts, Picture, read_image

PEER = "scikit-image `slic` + `cut_normalized`"
METHODS: dict[str, Callable[[np.ndarray], Any]] = {
    PEER: skimage_normalized_cuts,
    "scikit-image `felzenszwalb`": lambda rgb: felzenszwalb(rgb, 500, 0.8, 500),
    "`dpyseg.segment`": lambda rgb: dpyseg.segment(rgb).labels,
    "of which `dpyseg.preprocess`": dpyseg.preprocess,
    "1,000 normalized-cut superpixels": lambda rgb: NormalizedCuts()(Picture.read(rgb)),
}


def command_row(name: str, *arguments: str | Path) -> list[str]:
    seconds, megabytes = run_command(*arguments)
    return [name, f"{seconds:.1f}", f"{megabytes:.0f}"]


def main() -> None:
    paths = bsds_images(bsds_parser(__doc__).parse_args())
    images = [read_image(path) for path in paths]
    for method in METHODS.values():
        method(images[0])
    # Taking turns on each image lets a change in the machine's load touch all methods alike.
    times = [[timed(method, rgb)[1] for method in METHODS.values()] for rgb in images]
    medians = dict(zip(METHODS, map(median, zip(*times, strict=True)), strict=True))
    print(f"{len(images)} images, {os.cpu_count()} cores")
    print_table(
        ["Warm, per image", "Median seconds", "Speed against the first row"],
        (
            [name, f"{seconds:.2f}", f"{medians[PEER] / seconds:.1f}×"]
            for name, seconds in medians.items()
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        large, out = Path(folder, "large.jpg"), ("--out", Path(folder, "out"))
        Image.fromarray(images[0]).resize((4000, 3000), Image.Resampling.BICUBIC).save(large)
        rows = [
            command_row("`dpyseg --help`", "--help"),
            command_row("`dpyseg segment`, one image", "segment", paths[0], *out),
            command_row("`dpyseg segment`, one image of 12 megapixels", "segment", large, *out),
            command_row(f"`dpyseg segment`, {len(paths)} images", "segment", *paths, *out),
            command_row(
                "`dpyseg segment --superpixels ncut`, one image",
                "segment",
                paths[0],
                *out,
                "--superpixels",
                "ncut",
            ),
            command_row(
                "`dpyseg compare`, one image, five models, three seeds", "compare", paths[0]
            ),
        ]
    print_table(["Cold", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
