"""The time of every feature, at its usual size and at ten times that, and beside its peers."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import psutil
from PIL import Image
from shared import (
    bsds_images,
    bsds_parser,
    print_table,
    run_command,
    run_process,
    skimage_normalized_cuts,
    timed,
)
from skimage.segmentation import felzenszwalb

import dpyseg
from dpyseg import plots
from dpyseg.models import DPY, HPY, RLDA, MultiImageDPY, ThesisDPY
from dpyseg.preprocessing import Corpus, NormalizedCuts, Watershed, preprocess, read_image

Task = Callable[[], Any]


def beside_peers(images: list[np.ndarray], extractor: dpyseg.Extractor) -> None:
    methods: dict[str, Callable[[np.ndarray], Any]] = {
        "scikit-image `slic(400, compactness=30)` + `cut_normalized`": skimage_normalized_cuts,
        "scikit-image `felzenszwalb(500, 0.8, 1500)`": lambda x: felzenszwalb(x, 500, 0.8, 1500),
        "`segment`": lambda x: dpyseg.segment(x).labels,
        "`segment(pretrained=True)`": lambda x: dpyseg.segment(x, pretrained=True).labels,
        "RLDA features, at 300×200": extractor,
    }
    for method in methods.values():
        method(images[0])
    # Taking turns on each image lets a change in the machine's load touch all methods alike.
    times = [[timed(method, rgb)[1] for method in methods.values()] for rgb in images]
    medians = list(map(median, zip(*times, strict=True)))
    print_table(
        ["Warm, per image", "Median seconds", "Speed against the first row"],
        (
            [name, f"{t:.2f}", f"{medians[0] / t:.1f}×"]
            for name, t in zip(methods, medians, strict=True)
        ),
    )


def tasks(images: list[np.ndarray], scale: int, file: Path) -> Iterator[tuple[str, str, Task]]:
    """Each feature, what grows, and a call at `scale` times the usual size."""
    rgb, count = images[1], 1000 * scale
    size = [round(side * scale**0.5) for side in rgb.shape[1::-1]]
    large = np.asarray(Image.fromarray(rgb).resize((size[0], size[1])))
    yield "`segment`", "481×321 pixels", lambda: dpyseg.segment(large).labels
    marks, middle = np.zeros(large.shape[:2], int), (size[1] // 2, size[0] // 2)
    marks[middle], marks[5, 5] = 1, 2
    yield (
        "`segment(markers=)`",
        "481×321 pixels",
        lambda: dpyseg.segment(large, markers=marks).labels,
    )
    whole = dpyseg.segment(large)
    yield "`select`, first", "481×321 pixels", lambda: replace(whole).select([middle]).mask
    whole.select([middle])
    yield "`select`, later", "481×321 pixels", lambda: whole.select([middle], [(5, 5)]).mask
    yield "`levels([0.2, 3])`", "481×321 pixels", partial(whole.levels, [0.2, 3])
    yield "`table`", "481×321 pixels", lambda: replace(whole).table()
    many = "1,000 superpixels"
    yield "`segment`", many, lambda: dpyseg.segment(rgb, superpixels=Watershed(count)).labels
    for method in (Watershed(count), NormalizedCuts(count)):
        name = f"`preprocess`, `{type(method).__name__}`"
        yield name, many, partial(preprocess, rgb, superpixels=method)
    data = preprocess(rgb, superpixels=Watershed(count))
    for model in (DPY(), ThesisDPY(), HPY()):
        yield f"`fit({type(model).__name__}())`", many, partial(dpyseg.fit, model, data)
    result = dpyseg.Segmentation(dpyseg.fit(DPY(), data))
    yield "`sample(64)`", many, lambda: dpyseg.Segmentation(replace(result.fit)).sample(64)
    yield "`to_arviz(20)`", many, lambda: replace(result.fit).to_arviz(20)
    yield "`diagnose`", many, lambda: replace(result.fit).diagnose()
    yield "`plots.layers`, drawn", many, lambda: plots.layers(result.fit).canvas.draw()
    yield "`save`", many, partial(result.fit.save, file)
    yield "`load`", many, partial(dpyseg.load, file)
    several = preprocess(images[: 2 * scale], superpixels=Watershed(300))
    yield "`fit(MultiImageDPY())`", "2 images", partial(dpyseg.fit, MultiImageDPY(), several)
    variants = {"dpy": DPY(), "hpy": HPY()}
    yield (
        "`study`, 2 variants, 3 seeds",
        "2 images",
        partial(dpyseg.study, variants, images[: 2 * scale]),
    )
    corpus = Corpus.of(images, documents=1000 * scale)
    yield (
        "`fit(RLDA(), steps=40)`",
        "1,000 documents",
        partial(dpyseg.fit, RLDA(), corpus, steps=40),
    )
    few = corpus.select(slice(20 * scale))
    yield "`gibbs(RLDA(), sweeps=2)`", "20 documents", partial(dpyseg.gibbs, RLDA(), few, 2)


def commands(paths: list[Path], folder: Path) -> Iterator[tuple[str, str, list[Any]]]:
    model, topics, images = folder / "discover/model.npz", folder / "topics.npz", paths
    yield "segment", "2 images", [*images, "--out", folder / "segment"]
    yield "discover", "2 images", [*images, "--out", folder / "discover"]
    yield "label", "2 images", [model, *images, "--out", folder / "label"]
    marks = np.zeros(read_image(paths[0]).shape[:2], np.uint8)
    marks[20:30, 100:200], marks[200:210, 100:200] = 1, 2
    (folder / "marks").mkdir(parents=True)
    Image.fromarray(marks).save(folder / "marks" / f"{paths[0].stem}.png")
    yield "teach", "2 images", [*images, "--markers", folder / "marks", "--out", folder / "teach"]
    yield "export", "2 images", [folder / "teach", "--out", folder / "coco.json"]
    yield "study", "2 images", [*images, "--models", "dpy", "hpy", "--out", folder / "study"]
    yield "features fit", "2 images", [*images, "--out", topics]
    yield "features extract", "2 images", [topics, *images, "--out", folder / "features.npz"]


def every_feature(paths: list[Path], images: list[np.ndarray], folder: Path) -> None:
    times: dict[tuple[str, str], list[float]] = {}
    for scale in (1, 10):
        for name, size, task in tasks(images, scale, folder / "fit.npz"):
            if scale == 1:
                task()
            times.setdefault((name, size), []).append(timed(task)[1])
            plt.close("all")
        for name, size, arguments in commands(paths[: 2 * scale], folder / str(scale)):
            seconds = run_command(*name.split(), *arguments)[0]
            times.setdefault((f"`dpyseg {name}`, cold", size), []).append(seconds)
    print_table(
        ["Feature", "Usual size", "Seconds", "At ten times the size"],
        ([*key, *(f"{t:.2f}" for t in seconds)] for key, seconds in times.items()),
    )


def extremes(path: Path, folder: Path) -> None:
    def python(program: str) -> float:
        return median(timed(subprocess.run, [sys.executable, "-c", program])[1] for _ in range(3))

    Image.open(path).resize((8000, 6000)).save(huge := folder / "huge.jpg", quality=90)
    seconds = [
        median(timed(lambda p=p: dpyseg.segment(p).labels)[1] for _ in range(3))
        for p in (huge, path)
    ]
    print(f"Warm: 48 megapixels take {seconds[0]:.2f} s, and 481×321 pixels {seconds[1]:.2f} s")
    print(
        "48 megapixels, cold: {:.1f} s and {:.0f} MB".format(
            *run_command("segment", huge, "--out", folder / "huge")
        )
    )
    usage = python("from dpyseg.api.cli.main import _parser; _parser().format_help()")
    print(f"--help: {usage:.2f} s; import numpy: {python('import numpy'):.2f} s")
    cold = median(run_command("segment", path, "--out", folder / f"cold{n}")[0] for n in range(3))
    print(f"One image, cold: {cold:.2f} s; import pyro: {python('import pyro'):.2f} s")
    program = "import dpyseg, sys; from dpyseg.preprocessing import Watershed; "
    program += "dpyseg.segment(sys.argv[1], superpixels=Watershed(10_000)).labels"
    print(f"10,000 superpixels: {run_process(sys.executable, '-c', program, path)[1]:.0f} MB")


def creep(images: list[np.ndarray]) -> None:
    rng = np.random.default_rng(0)
    for number in range(1, 1001):
        height, width = rng.integers(60, 200, 2)
        dpyseg.segment(images[number % len(images)][:height, :width], superpixels=Watershed(200))
        if number % 200 == 0:
            print(f"After {number} images: {psutil.Process().memory_info().rss / 1e6:.0f} MB")


def main() -> None:
    parser = bsds_parser(__doc__)
    parts = ("peers", "features", "extremes", "creep")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    paths = bsds_images(options)
    images = [read_image(path) for path in paths]
    with tempfile.TemporaryDirectory() as folder:
        if "creep" in options.parts:
            creep(images)
        if "peers" in options.parts:
            beside_peers(images, dpyseg.learn_features(images))
        if "features" in options.parts:
            every_feature(paths, images, Path(folder))
        if "extremes" in options.parts:
            extremes(paths[0], Path(folder))


if __name__ == "__main__":
    main()
