"""What variants of the model cost, and how well their hyperparameters are recovered."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import distributions as dist
from shared import bsds_images, bsds_parser, print_table, timed

import dpyseg
from dpyseg import models
from dpyseg.models import DPY, Learned, PitmanYor
from dpyseg.preprocessing import Colour, Data, Graph, Mean, Scene, Watershed

DISCOUNTS, LENGTH_SCALE, IMAGES = (0.05, 0.6), 0.3, 12


class StudentT(models.Likelihood):
    def priors(self, x: torch.Tensor) -> dict[str, Any]:
        centre, spread = x.mean(0), x.std(0)
        return {"loc": dist.Normal(centre, spread), "scale": dist.InverseGamma(3.0, spread)}

    def density(self, loc: torch.Tensor, scale: torch.Tensor) -> Any:  # type: ignore[override]
        return dist.StudentT(4.0, loc, scale)


def with_unused_site(data: Data) -> None:
    pyro.sample("spare", dist.Normal(0.0, 1.0))
    DPY()(data)


#: Each model, and whether it observes mean colours in place of the histograms.
VARIANTS: dict[str, tuple[Any, bool]] = {
    "The default": (DPY(), False),
    "An added site that nothing uses": (with_unused_site, False),
    "Hyperpriors on both stick settings": (
        DPY(sticks=PitmanYor(dist.Beta(1.0, 2.0), dist.Gamma(2.0, 1.0))),
        False,
    ),
    "`Gaussian()`": (DPY(), True),
    '`Gaussian("full")`': (DPY(likelihoods={"mean_colour": models.Gaussian("full")}), True),
    "`0.2 * Matern() + ContourKernel()`": (
        DPY(kernel=0.2 * models.Matern() + models.ContourKernel()),
        False,
    ),
    "`Potts()`": (DPY(label_terms=[models.Potts()]), False),
    "The cookbook's Student-t": (DPY(likelihoods={"mean_colour": StudentT()}), True),
}


def costs(photographs: list[Data]) -> None:
    seconds, elbos = np.zeros((2, len(VARIANTS), len(photographs)))
    for column, data in [(0, photographs[0]), *enumerate(photographs)]:  # the first warms up
        for row, (model, on_values) in enumerate(VARIANTS.values()):
            # A new graph has no basis yet, so that each fit pays for its own.
            scene = replace(data[0], graph=replace(data[0].graph))
            fresh = Data([replace(scene, counts={}) if on_values else replace(scene, values={})])
            fit, seconds[row, column] = timed(dpyseg.fit, model, fresh)
            elbos[row, column] = fit.elbo
    rows = [
        [
            name,
            f"{own.mean():.2f}",
            f"{own.sum() / seconds[0].sum():.1f}",
            f"{max(own / seconds[0]):.1f}",
        ]
        for name, own in zip(VARIANTS, seconds, strict=True)
    ]
    print_table(["Variant", "Seconds", "Against the default", "On the worst photograph"], rows)
    print(f"The unused site changes the ELBO by at most {abs(elbos[1] - elbos[0]).max():.2f} nats.")


def learned(photographs: list[Data]) -> None:
    starts = [DPY(sticks=PitmanYor(Learned(start))) for start in (0.05, 0.3, 0.7)]
    ends = [
        [dpyseg.fit(m, data).params["region_discount"].item() for m in starts]
        for data in photographs
    ]
    print("Learned discounts differ by", np.sort(np.ptp(ends, 1)).round(3))


def coverage(repeats: int) -> None:
    """Twelve images of 16 by 16 superpixels, each with 30 draws from 15 words."""
    data = Data(
        [Scene(Graph.grid(16, 16), {"words": torch.full((256, 15), 2)}) for _ in range(IMAGES)]
    )
    kernel = models.SquaredExponential(LENGTH_SCALE, rank=24, least_noise=0.05)
    base = DPY(kernel=kernel, appearance=models.Appearance(0.3), detail=None)
    priors = PitmanYor(dist.Beta(1.0, 1.5)), replace(kernel, length_scale=dist.LogNormal(-1.6, 0.7))
    rows, unknown = [], replace(base, sticks=priors[0], kernel=priors[1])
    for discount in DISCOUNTS:
        truth = replace(base, sticks=PitmanYor(discount))
        found = [
            dpyseg.fit(unknown, truth.simulate(data, seed).data).intervals()
            for seed in range(repeats)
        ]
        for name, value in (("region_discount", discount), ("length_scale", LENGTH_SCALE)):
            low, high = np.array([each[name] for each in found]).T
            covered = ((low <= value) & (value <= high)).sum()
            interval, ends = (
                f"{np.median(low):.2f}–{np.median(high):.2f}",
                f"{low.min():.2f}–{high.max():.2f}",
            )
            rows.append([str(discount), f"`{name}`", interval, ends, f"{covered} of {repeats}"])
    print_table(
        ["True discount", "Setting", "Median interval", "All intervals span", "Covered"], rows
    )


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="simulations for each discount")
    parser.add_argument("--parts", nargs="+", default=["costs", "learned", "coverage"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    if "costs" in options.parts:
        features = [*Watershed.features, Mean(Colour())]
        costs([dpyseg.preprocess(path, features=features) for path in bsds_images(options)])
    if "learned" in options.parts:
        learned([dpyseg.preprocess(path) for path in bsds_images(options)])
    if "coverage" in options.parts:
        coverage(options.repeats)


if __name__ == "__main__":
    main()
