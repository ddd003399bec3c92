"""The sticks and the kernel's reach, by the likelihood of people's segmentations.

Neither reads the image's colours or textures, so both can be learned before the evidence is.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import betaincinv, gammaln, ndtri, owens_t

from dpyseg.inference.learning.examples import Example, rounded
from dpyseg.models.base import Model
from dpyseg.models.kernels import GraphKernel, Kernel, is_built_in
from dpyseg.models.kernels.distance import DistanceKernel
from dpyseg.models.layers import LayeredModel
from dpyseg.models.settings import is_fixed
from dpyseg.models.sticks import DirichletProcess, PitmanYor

# Images of one segment, or of nothing but tiny ones, would send each setting to a limit.
DISCOUNTS, CONCENTRATIONS = (0.0, 0.9), (0.05, 100.0)
REACHES = {"decay": (1e-5, 10.0), "length_scale": (0.02, 5.0)}
PAIRS = 4000  # of superpixels, in each image
QUANTILES = 64  # at which each stick's prior is integrated


def learn_priors[ModelT: Model](model: ModelT, examples: Sequence[Example], seed: int) -> ModelT:
    """The model with the `sticks` and `kernel` that suit the examples.

    Only plain numbers in dpyseg's own classes change. What is `Learned`, has a hyperprior, or
    belongs to a sum of kernels or a user's class stays as it is declared.
    """
    sticks = model.sticks
    sizes = [np.bincount(row[row >= 0]) for example in examples for row in example.people]
    best = likeliest_sticks(sizes, discounted=not isinstance(sticks, DirichletProcess))
    if type(sticks) in (PitmanYor, DirichletProcess):
        names = ["concentration"] + ["discount"] * (type(sticks) is PitmanYor)
        free = {name: getattr(best, name) for name in names if is_fixed(getattr(sticks, name))}
        model = replace(model, sticks=replace(sticks, **free))
    if isinstance(model, LayeredModel) and model.truncation > 1:
        kernel = likeliest_kernel(model.kernel, best, model.truncation, examples, seed)
        return replace(model, kernel=kernel)
    return model


def likeliest_sticks(sizes: Sequence[np.ndarray], discounted: bool = True) -> PitmanYor:
    """By maximum likelihood, given the sizes in superpixels of each segmentation's segments.

    Segments in size-biased order are the sticks as they break. With the sticks integrated out,
    the order drops out too. With discount d and concentration c, for K segments of total size n::

        p(n_1 ... n_K) = prod_{k<K} (c + k d) prod_k [Gamma(n_k - d) / Gamma(1 - d)]
                         Gamma(c + 1) / Gamma(c + n)
    """
    sizes = [own[own > 0] for own in sizes if own.any()]
    every, totals = np.concatenate(sizes), np.array([own.sum() for own in sizes])
    breaks = np.concatenate([np.arange(1, len(own)) for own in sizes])

    def cost(point: np.ndarray) -> float:
        d, c = point[0], np.exp(point[1])
        segments = np.log(c + breaks * d).sum() + (gammaln(every - d) - gammaln(1 - d)).sum()
        return -(segments + (gammaln(c + 1) - gammaln(c + totals)).sum()) / len(sizes)

    limits = [DISCOUNTS if discounted else (0.0, 0.0), tuple(np.log(CONCENTRATIONS))]
    found = minimize(cost, [0.3 * discounted, 0.0], method="Powell", bounds=limits, tol=1e-6).x
    return PitmanYor(round(float(found[0]), 3), rounded(np.exp(found[1])))


def likeliest_kernel(
    kernel: Kernel, sticks: PitmanYor, truncation: int, examples: Sequence[Example], seed: int
) -> Kernel:
    """With the reach that best predicts which pairs of superpixels share a segment."""
    name = "decay" if isinstance(kernel, GraphKernel) else "length_scale"
    known = isinstance(kernel, GraphKernel | DistanceKernel) and is_built_in(kernel)
    if not (known and is_fixed(getattr(kernel, name))):
        return kernel
    rng = np.random.default_rng(seed)
    pairs = [_pairs(example.people, rng) for example in examples]
    if not any(len(together) for _, together in pairs):
        return kernel
    # The chance changes fastest near a correlation of 1, and is smooth in the angle.
    angles = np.linspace(0, np.pi, 128)[1:-1]
    table = chance_together(np.cos(angles), sticks, truncation)

    def with_reach(reach: float) -> Kernel:
        setting: dict[str, Any] = {name: reach}
        return replace(kernel, **setting)

    def cost(log_reach: float) -> float:
        candidate, total = with_reach(np.exp(log_reach)), 0.0
        for example, (ends, together) in zip(examples, pairs, strict=True):
            first, second = candidate.basis(example.data[0]).loadings.numpy()[ends]
            chances = np.interp(np.arccos((first * second).sum(1)), angles, table)
            total -= together @ np.log(chances) + (1 - together) @ np.log1p(-chances)
        return total

    found = minimize_scalar(cost, bounds=np.log(REACHES[name]), options={"xatol": 0.05})
    return with_reach(rounded(np.exp(found.x)))


def chance_together(correlations: np.ndarray, sticks: PitmanYor, truncation: int) -> np.ndarray:
    """The prior chance that two superpixels share a region, given their layers' correlation.

    Both must lie above the thresholds of layers 1 ... k - 1, and under that of layer k. With
    Owen's function T, the first lies under a threshold t and the second above it with chance
    2 T(t, sqrt((1 - rho) / (1 + rho))).
    """
    prior = sticks.proportions(truncation - 1, "region")
    a, b = (x.double().numpy()[:, None] for x in (prior.concentration1, prior.concentration0))
    shares = betaincinv(a, b, (np.arange(QUANTILES) + 0.5) / QUANTILES).clip(1e-12, 1 - 1e-12)
    slopes = np.sqrt((1 - correlations) / (1 + correlations))[:, None, None]
    parted, means = 2 * owens_t(ndtri(shares), slopes).mean(-1), shares.mean(-1)
    under = np.pad(means - parted, ((0, 0), (0, 1)), constant_values=1)  # the last takes all
    above = np.pad(1 - means - parted, ((0, 0), (1, 0)), constant_values=1)
    return (above.cumprod(1) * under).sum(1)


def _pairs(people: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """(2, M) random pairs, and the share of those who labelled both that put them together."""
    ends = rng.integers(people.shape[1], size=(2, PAIRS))
    first, second = people[:, ends[0]], people[:, ends[1]]
    known = (first >= 0) & (second >= 0) & (ends[0] != ends[1])
    kept = known.any(0)
    return ends[:, kept], ((first == second) & known).sum(0)[kept] / known.sum(0)[kept]
