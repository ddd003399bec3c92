"""How well the uncertainty matches people's disagreement, over random pixel pairs of BSDS500."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import maximum_filter
from shared import bsds_examples, bsds_parser, print_table

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.analysis.pictures import borders
from dpyseg.api.segmentation import segments_of
from dpyseg.models.dpy import DPY
from dpyseg.preprocessing.data import Data

PAIRS, DRAWS, BINS = 20_000, 64, 10
DETAILS = (0.2, 0.7, 3.0)
REACH = 2  # pixels by which a boundary may be out of place


def together(labellings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each pair of flat pixel indices, the share of (M, H, W) labellings that join it."""
    flat = labellings.reshape(len(labellings), -1)
    return (flat[:, pairs[0]] == flat[:, pairs[1]]).mean(0)


def brier(forecast: np.ndarray, people: np.ndarray) -> float:
    """The mean squared error against each person's yes or no, given the share who said yes."""
    return float(np.mean(people * (1 - forecast) ** 2 + (1 - people) * forecast**2))


def reliability(forecast: np.ndarray, people: np.ndarray) -> np.ndarray:
    """(bins, 3): the mean forecast, the mean outcome and the share of the pairs in each bin."""
    bins = np.minimum(forecast * BINS, BINS - 1).astype(int)
    masks = [bins == number for number in np.unique(bins)]
    return np.array([(forecast[mask].mean(), people[mask].mean(), mask.mean()) for mask in masks])


def boundary_forecasts(result: dpyseg.Segmentation, people: list[np.ndarray]) -> list[np.ndarray]:
    """(3, M) twice: the people's boundaries, those of `labels`, and the forecast.

    First on the borders between superpixels, where the map is defined. Then near every pixel.
    """
    scene, side = result.fit.data[0], 2 * REACH + 1
    drawn = np.mean([maximum_filter(borders(person), side) for person in people], 0)
    own = np.stack([borders(result.labels), result.boundary_probability])
    on_borders = np.stack([drawn, *own])[:, borders(scene.place(scene.graph.index, -1))]
    near = np.stack([drawn, *maximum_filter(own, side, axes=(1, 2))])
    return [on_borders, near.reshape(3, -1)[:, ::7]]


def mean_segments(data: Data, detail: float) -> float:
    result = dpyseg.Segmentation(dpyseg.fit(DPY(detail=detail), data))
    return sum(count * share for count, share in result.count_distribution.items())


def with_two_constants(same: np.ndarray, people: np.ndarray) -> np.ndarray:
    return np.where(same == 1, people[same == 1].mean(), people[same == 0].mean())


def row(name: str, forecast: np.ndarray, baseline: np.ndarray, people: np.ndarray) -> list[str]:
    score, curve = brier(forecast, people), reliability(forecast, people)
    error = np.abs(curve[:, 0] - curve[:, 1]) @ curve[:, 2]
    return [name, f"{score:.4f}", f"{score / brier(baseline, people) - 1:+.1%}", f"{error:.3f}"]


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--figure", type=Path, help="where to draw the reliability curve")
    options = parser.parse_args()
    rng, shares, rand, lines, counts = np.random.default_rng(0), [], [], [], []
    for path, people in bsds_examples(options):
        result = dpyseg.segment(path)
        scene, pairs = result.fit.data[0], rng.integers(result.labels.size, size=(2, PAIRS))
        mode = [
            scene.paint(segments_of(scene, z)) for z in result.fit.sample(DRAWS)["labels"].numpy()
        ]
        groups = (np.stack(people), result.labels[None], np.stack(mode), result.sample(DRAWS))
        shares.append([together(group, pairs) for group in groups])
        lines.append(boundary_forecasts(result, people))
        counts.append([mean_segments(result.fit.data, detail) for detail in DETAILS])
        surest = np.argsort(result.uncertainty.ravel(), kind="stable")[
            : int(0.8 * result.labels.size)
        ]
        rand.append(
            [
                np.mean(
                    [agreement(result.labels.ravel()[kept], p.ravel()[kept]).pri for p in people]
                )
                for kept in (slice(None), surest)
            ]
        )

    human, same, variational, calibrated = np.concatenate(shares, axis=1)
    baseline = with_two_constants(same, human)
    forecasts = {
        "`labels`, with the best two constants": baseline,
        "`fit.sample`, one variational mode": variational,
        "`sample`": calibrated,
    }
    rows, (figure, ax) = [], plt.subplots(figsize=(4.4, 4), layout="constrained")
    for name, forecast in forecasts.items():
        rows.append(row(name, forecast, baseline, human))
        if forecast is not baseline:
            curve = reliability(forecast, human)
            ax.plot(curve[:, 0], curve[:, 1], "o-", label=name.replace("`", ""))
    header = ["Forecast", "Brier score", "Against the first row", "Calibration error"]
    print_table(header, rows)
    for where, found in zip(("on borders", "everywhere"), zip(*lines, strict=True), strict=True):
        human, own, probability = np.concatenate(found, axis=1)
        baseline = with_two_constants(own, human)
        forecasts = {"The borders of `labels`, with the best two constants": baseline}
        forecasts[f"`boundary_probability`, {where}"] = probability
        print_table(header, [row(name, x, baseline, human) for name, x in forecasts.items()])
    print(f"Segments in a draw at a detail of {DETAILS}: {np.mean(counts, 0).round(1)}")
    print("PRI of all pixels {:.3f}, and of the surest 80% {:.3f}".format(*np.mean(rand, 0)))
    if options.figure:
        ax.plot([0, 1], [0, 1], "k:", linewidth=1)
        ax.set(xlabel="Share of draws that join a pair", ylabel="Share of people who do")
        ax.legend()
        figure.savefig(options.figure, dpi=110)


if __name__ == "__main__":
    main()
