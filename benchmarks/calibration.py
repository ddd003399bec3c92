"""How well the uncertainty matches people's disagreement, over random pixel pairs of BSDS500."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from shared import bsds_examples, bsds_parser, print_table

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.api.segmentation import segments_of

PAIRS, DRAWS, BINS = 20_000, 64, 10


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


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--figure", type=Path, help="where to draw the reliability curve")
    options = parser.parse_args()
    rng, shares, rand = np.random.default_rng(0), [], []
    for path, people in bsds_examples(options):
        result = dpyseg.segment(path)
        scene, pairs = result.fit.data[0], rng.integers(result.labels.size, size=(2, PAIRS))
        mode = [
            scene.paint(segments_of(scene, z)) for z in result.fit.sample(DRAWS)["labels"].numpy()
        ]
        groups = (np.stack(people), result.labels[None], np.stack(mode), result.sample(DRAWS))
        shares.append([together(group, pairs) for group in groups])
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
    baseline = np.where(same == 1, human[same == 1].mean(), human[same == 0].mean())
    forecasts = {
        "`labels`, with the best two constants": baseline,
        "`fit.sample`, one variational mode": variational,
        "`sample`": calibrated,
    }
    rows, (figure, ax) = [], plt.subplots(figsize=(4.4, 4), layout="constrained")
    for name, forecast in forecasts.items():
        score, curve = brier(forecast, human), reliability(forecast, human)
        error = np.abs(curve[:, 0] - curve[:, 1]) @ curve[:, 2]
        rows.append(
            [name, f"{score:.4f}", f"{score / brier(baseline, human) - 1:+.1%}", f"{error:.3f}"]
        )
        if forecast is not baseline:
            ax.plot(curve[:, 0], curve[:, 1], "o-", label=name.replace("`", ""))
    print_table(["Forecast", "Brier score", "Against the first row", "Calibration error"], rows)
    print("PRI of all pixels {:.3f}, and of the surest 80% {:.3f}".format(*np.mean(rand, 0)))
    if options.figure:
        ax.plot([0, 1], [0, 1], "k:", linewidth=1)
        ax.set(xlabel="Share of draws that join a pair", ylabel="Share of people who do")
        ax.legend()
        figure.savefig(options.figure, dpi=110)


if __name__ == "__main__":
    main()
