"""What a fit predicts of each observation from all the others, in the form that ArviZ takes.

A model's own log likelihood is tempered by `detail` and `feature_weights`, so that a lower weight
always looks better. The *score* that ArviZ is made to estimate has no weight. For superpixel i,
with p(t) the probability of its label given everything but its own row::

    counts   sum_v (x_iv / mean total) ln sum_t p(t) share_tv      one word per average superpixel
    values   ln sum_t p(t) density(x_i | t)

As in a held-out score, the shares are those of the other superpixels in the class. The whole row
of a multinomial is not scored: the pixels of a superpixel are far from independent, so the model
with the vaguest classes would win.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

TINY = 1e-30
LEAST_SMOOTHED = 25  # ArviZ smooths the weights of no fewer draws


@dataclass(frozen=True, eq=False)
class Pointwise:
    """M observations in each of S draws."""

    scores: Tensor  #: (S, M)
    fitted: Tensor  #: (S, M): the log likelihood at the weight that the fit gave it
    summaries: Tensor  #: (M,): one number that stands for each observation
    replicates: Tensor  #: (S, M): the same of replicated data
    predictions: dict[str, Tensor] = field(default_factory=dict)  #: whole replicates, by site

    @classmethod
    def side_by_side(cls, parts: Sequence[Self]) -> Self:
        """Other observations in the same draws."""
        columns = zip(
            *((p.scores, p.fitted, p.summaries, p.replicates) for p in parts), strict=True
        )
        scores, fitted, summaries, replicates = (torch.cat(own, -1) for own in columns)
        predictions = {name: x for part in parts for name, x in part.predictions.items()}
        return cls(scores, fitted, summaries, replicates, predictions)

    @classmethod
    def in_turn(cls, parts: Sequence[Self]) -> Self:
        """Other draws of the same observations."""
        columns = zip(*((p.scores, p.fitted, p.replicates) for p in parts), strict=True)
        scores, fitted, replicates = map(torch.cat, columns)
        predictions = {
            n: torch.cat([p.predictions[n] for p in parts]) for n in parts[0].predictions
        }
        return cls(scores, fitted, parts[0].summaries, replicates, predictions)

    def log_likelihood(self) -> Tensor:
        """(S, M): `fitted`, plus the constant for each observation that makes ArviZ find its score.

        The draws saw an observation at its fitted weight, so only that gives the right importance
        weights and Pareto k. A constant changes neither. It is 0 where the score is the same.
        """
        scores, fitted = self.scores.double().cpu(), self.fitted.double().cpu()
        # ArviZ refuses an observation that is the same in all draws, such as an empty row.
        fitted = fitted + 1e-9 * torch.linspace(-1, 1, len(fitted))[:, None]
        weights = _log_weights(fitted)
        return fitted + (scores + weights).logsumexp(0) - (fitted + weights).logsumexp(0)


def _log_weights(fitted: Tensor) -> Tensor:
    """(S, M): the weights with which ArviZ leaves each observation out, up to a constant."""
    if len(fitted) < LEAST_SMOOTHED:
        return -fitted
    from arviz_stats.base import array_stats  # its import is slow

    with np.errstate(all="ignore"):  # `arviz.loo` reports on the tails itself
        return torch.from_numpy(array_stats.psislw(fitted.numpy().T)[0]).T


class Summary:
    """Rows of several tables as one number each: their place on the data's first principal axis."""

    def __init__(self, tables: Sequence[Tensor], are_counts: Sequence[bool]) -> None:
        self._are_counts = are_counts
        self._spreads = [x.std(0, correction=0) * x.shape[1] ** 0.5 for x in tables]
        rows = self._features(tables).double()
        self._centre = rows.mean(0)
        centred = rows - self._centre
        if len(centred) < centred.shape[1]:  # the smaller of the two Gram matrices will do
            axis = centred.T @ torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1]
        else:
            axis = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        spread = (centred @ axis).std(correction=0)
        self._axis = axis * axis[axis.abs().argmax()].sign() / (spread if spread > 1e-9 else 1.0)
        self.observed = self(tables)

    def __call__(self, tables: Sequence[Tensor]) -> Tensor:
        """From (..., N, D) tables to (..., N), in standard deviations of the data."""
        # Rounded, so that a replicate which equals the data ties with it.
        exact = self._features(tables).double() @ self._axis - self._centre @ self._axis
        return exact.round(decimals=9).float()

    def _features(self, tables: Sequence[Tensor]) -> Tensor:
        parts = [
            (x / x.sum(-1, keepdim=True).clamp(min=TINY)).sqrt()
            if counts
            else x / spread.where(spread > 0, torch.inf)
            for x, counts, spread in zip(tables, self._are_counts, self._spreads, strict=True)
        ]
        return torch.cat(parts, -1)


def word_scores(counts: Tensor, shares: Tensor) -> Tensor:
    """(..., N), given (N, V) counts and their predicted shares. An average row is one word."""
    return (counts * shares.clamp(min=TINY).log()).sum(-1) / counts.sum(1).mean().clamp(min=TINY)
