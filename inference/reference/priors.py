"""The priors on labels as the sampler uses them: `Sticks` and `Layers`, with the same methods.

Moves of many labels at once hold a `Carried`, which suits any labels. Moves of single labels hold
the prior's own values, from `draw`, and afterwards `carry` turns those back.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaln, log_ndtr, logsumexp, ndtri_exp

from dpyseg.inference.reference import probit_layers
from dpyseg.models.basis import Basis

SLICE_STEPS, SHRINKAGES = 3, 20
CACHE_BYTES = 2**26  # for all the images together


class Carried(NamedTuple):
    noise: np.ndarray  #: (T, D), standard normal a priori. The last row waits for a layer
    log_weights: np.ndarray  #: (T-1,): on average over the noise, their product is p(labels)


@dataclass(frozen=True, eq=False)
class Sticks:
    """Independent choices from stick-breaking weights. The sticks integrate out, so D is 0."""

    shapes: np.ndarray  #: (T-1, 2) of the Beta priors

    def _posterior(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels, minlength=len(self.shapes) + 1)
        return self.shapes + np.stack([counts, len(labels) - counts.cumsum()], 1)[:-1]

    def start(
        self, labels: np.ndarray, rng: np.random.Generator | None = None, draws: int = 1
    ) -> tuple[Carried, float]:
        """What to carry, and ln p(labels)."""
        weights = betaln(*self._posterior(labels).T) - betaln(*self.shapes.T)
        return Carried(np.empty((len(weights) + 1, 0)), weights), weights.sum()

    def moved(self, old: Carried, labels: np.ndarray, order: np.ndarray, span: range) -> Carried:
        return self.start(labels)[0]

    def draw(self, labels: np.ndarray, carried: object, rng: np.random.Generator) -> np.ndarray:
        """(T-1, 2): ln v and ln(1 - v). Gamma variables of a small shape would underflow."""
        shapes = self._posterior(labels)
        logs = np.log(rng.gamma(shapes + 1)) - rng.exponential(size=shapes.shape) / shapes
        return logs - np.logaddexp(*logs.T)[:, None]

    def log_probs(self, drawn: np.ndarray) -> np.ndarray:
        """(T,)."""
        return np.append(drawn[:, 0], 0) + np.append(0, drawn[:, 1].cumsum())

    def carry(self, labels: np.ndarray, drawn: np.ndarray, rng: np.random.Generator) -> Carried:
        return self.start(labels)[0]

    @staticmethod
    def proportions(drawn: np.ndarray) -> np.ndarray:
        """(T-1,): the value of the model's site, which float32 must keep inside (0, 1)."""
        limits = np.finfo(np.float32)
        return np.exp(drawn[:, 0]).clip(limits.tiny, 1 - limits.eps)


@dataclass(frozen=True, eq=False)
class Layers:
    """Thresholded layers, each held as its threshold and weights. See `probit_layers`."""

    shapes: np.ndarray  #: (T-1, 2) of the Beta priors of the thresholds' sticks
    design: np.ndarray  #: (N, D)
    cache: probit_layers.Cache

    @classmethod
    def of(cls, shapes: np.ndarray, basis: Basis, images: int, earlier: object = None) -> Self:
        """`earlier` is this prior under other hyperparameters, whose cache may still hold."""
        design = np.ascontiguousarray(basis.design.cpu().double().numpy())
        if isinstance(earlier, Layers) and np.array_equal(earlier.design, design):
            return cls(shapes, design, earlier.cache)
        size = design.shape[1]
        slots = int(np.clip(CACHE_BYTES // (8 * images * size**2), 1, 2**14))
        cache = np.zeros(slots, np.uint64), np.empty((slots, size)), np.empty((slots, size, size))
        return cls(shapes, design, cache)

    def _gaussians(self, labels: np.ndarray, span: range | None = None) -> tuple[np.ndarray, ...]:
        first, end = (0, len(self.shapes)) if span is None else (span.start, span.stop)
        return probit_layers.gaussians(self.design, self.shapes, self.cache, labels, first, end)

    def _log_weights(self, labels: np.ndarray, noise: np.ndarray, span: range) -> np.ndarray:
        own = np.ascontiguousarray(noise[:, span.start : span.stop])
        gaussians = self._gaussians(labels, span)
        return probit_layers.log_weights(
            self.design, self.shapes, labels, span.start, *gaussians, own
        )

    def start(
        self, labels: np.ndarray, rng: np.random.Generator, draws: int = 1
    ) -> tuple[Carried, float]:
        """Importance resampling of each layer, and the log of an unbiased estimate of p(labels)."""
        count = len(self.shapes)
        noise = rng.standard_normal((draws, count + 1, self.design.shape[1]))
        weights, each = self._log_weights(labels, noise, range(count)), np.arange(count)
        chosen = (weights + rng.gumbel(size=weights.shape)).argmax(0)
        carried = Carried(np.vstack([noise[chosen, each], noise[0, -1]]), weights[chosen, each])
        return carried, logsumexp(weights, 0, b=1 / draws).sum()

    def moved(self, old: Carried, labels: np.ndarray, order: np.ndarray, span: range) -> Carried:
        """Layer k takes the noise of layer `order[k]`. Only the depths in `span` have changed."""
        noise, weights = old.noise[order], old.log_weights.copy()
        span = range(span.start, min(span.stop, len(weights)))
        weights[span.start : span.stop] = self._log_weights(labels, noise[None], span)[0]
        return Carried(noise, weights)

    def draw(self, labels: np.ndarray, carried: Carried, rng: np.random.Generator) -> np.ndarray:
        """(T-1, D): each layer's threshold, and then its weights."""
        locs, scales = self._gaussians(labels)
        return locs + np.matvec(scales, carried.noise[:-1])

    def log_probs(self, drawn: np.ndarray) -> np.ndarray:
        """(N, T)."""
        return probit_layers.label_log_probs(self.design, drawn)

    def carry(self, labels: np.ndarray, drawn: np.ndarray, rng: np.random.Generator) -> Carried:
        """This also moves the layers, given the labels."""
        count, size = drawn.shape
        normals = rng.standard_normal((count, SLICE_STEPS, size))
        uniforms = rng.random((count, SLICE_STEPS, 2 + SHRINKAGES))
        noise, weights = probit_layers.slice_sample(
            self.design, self.shapes, labels, *self._gaussians(labels), drawn, normals, uniforms
        )
        return Carried(np.vstack([noise, rng.standard_normal(size)]), weights)

    @staticmethod
    def explicit(
        labels: np.ndarray, drawn: np.ndarray, basis: Basis, rng: np.random.Generator
    ) -> np.ndarray:
        """(T-1, N): the layers' values, on the side of each threshold that the labels need."""
        margins, depths = drawn @ basis.design.cpu().numpy().T, np.arange(len(drawn))[:, None]
        signs = np.where(labels > depths, -1.0, 1.0)
        allowed = np.where(labels >= depths, log_ndtr(signs * margins), 0.0)
        noise = signs * ndtri_exp(allowed - rng.exponential(size=margins.shape))
        gaps = (noise - margins) * basis.noise.sqrt().cpu().numpy()
        # Rounding to float32 must not carry a value across its threshold.
        return drawn[:, :1] + np.sign(gaps) * np.maximum(np.abs(gaps), 1e-5)
