"""Time, memory, accuracy and seams of `dpyseg segment` on generated 4-band scenes.

python benchmarks/large_scenes.py 1500 5000 --jobs 2
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from scipy.ndimage import median_filter
from scipy.spatial import KDTree
from shared import run_command

from dpyseg.analysis.metrics import agreement
from dpyseg.api.presets import PRESETS
from dpyseg.api.tiling.grid import Grid

FIELD, BANDS, CHUNK = 70, 4, 256  # pixels across a field, and across a tile of the TIFF


def write_scene(path: Path, side: int) -> np.ndarray:
    """Voronoi fields with noise and a slow drift. Returns the true labels."""
    rng, count = np.random.default_rng(side), max(side**2 // FIELD**2, 2)
    tree, means = KDTree(rng.uniform(0, side, (count, 2))), rng.normal(size=(count, BANDS))
    waves, truth = rng.normal(0, 1 / 150, (2, BANDS)), np.empty((side, side), np.int32)

    def chunks() -> Iterator[np.ndarray]:
        for top in range(0, side, CHUNK):
            for left in range(0, side, CHUNK):
                own = truth[top : top + CHUNK, left : left + CHUNK]
                places = np.moveaxis(np.indices(own.shape), 0, -1) + (top, left)
                own[:] = tree.query(places)[1]
                noise = rng.normal(0, 0.3, (*own.shape, BANDS))
                values = means[own] + 0.4 * np.sin(places @ waves) + noise
                yield (5000 + 500 * values).astype(np.uint16)

    tifffile.imwrite(
        path,
        chunks(),
        shape=(side, side, BANDS),
        dtype=np.uint16,
        tile=(CHUNK, CHUNK),
        photometric="minisblack",
        planarconfig="contig",
        compression="zlib",
    )
    return truth


def seams(labels: np.ndarray) -> tuple[float, float]:
    """The rate of borders in the overlaps over that elsewhere, and on the worst row or column
    over that on the 20 beside it."""
    grid = Grid.of((len(labels), len(labels)), PRESETS["bands"])
    rates = np.array([(lines[1:] != lines[:-1]).mean(1) for lines in (labels, labels.T)])
    shared = np.zeros(rates.shape[1], bool)
    for rows in grid.rows[1:]:
        shared[rows.start - 1 : rows.start + grid.overlap] = True
    worst = (rates / median_filter(rates, (1, 21))).max()
    return rates[:, shared].mean() / rates[:, ~shared].mean(), worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", type=int, nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    print("| Side | Tiles | s/MP | With start-up | Peak GB | Covering | Seam ratio | Worst line |")
    print("| --- " * 8 + "|")
    for side in options.sides:
        with tempfile.TemporaryDirectory() as folder:
            scene, out = Path(folder, "scene.tif"), Path(folder, "out")
            truth = write_scene(scene, side)
            seconds, peak = run_command("segment", scene, "--out", out, "--jobs", str(options.jobs))
            entry = json.loads((out / "summary.json").read_text())["images"]["scene"]
            labels = np.array(Image.open(out / entry["labels"]))
        (ratio, worst), (true_ratio, true_worst) = seams(labels), seams(truth)
        covering, megapixels = agreement(labels[::2, ::2], truth[::2, ::2]).covering, side**2 / 1e6
        print(
            f"| {side:,} | {entry.get('tiles', 1)} | {entry['seconds'] / megapixels:.1f} "
            f"| {seconds / megapixels:.1f} | {peak / 1e3:.2f} | {covering:.3f} "
            f"| {ratio:.2f} (truth {true_ratio:.2f}) | {worst:.1f} (truth {true_worst:.1f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
