"""The one record of a fit."""

import math
import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Self

import numpy as np
from torch import Tensor

from dpyseg.inference.draws import sample_latents
from dpyseg.inference.options import Options
from dpyseg.inference.run import Callback, Run
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.exclusion import lazy_property, public


class FitWarning(UserWarning):
    """A fit fell back to a stock ELBO, did not converge, or ran out of layers."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit(ABC):
    """A fitted model. `model` and `guide` are ordinary Pyro programs that take `data`.

    `dpyseg.fit` returns a `SegmentationFit` or a `TopicFit`. They add methods, and no fields.
    """

    declared: Program  #: the model as it was given
    options: Options  #: the rest of the request, so that the fit can be repeated
    model: Program  #: the model, with any learned hyperparameters at their fitted values
    guide: Program  #: the guide, at its fitted parameters
    data: Any  #: the `Data` or `Corpus` that was fitted
    params: dict[str, Tensor]  #: the fitted parameters, by name
    elbo: float  #: the complete bound in nats; higher is better
    elbo_error: float  #: its Monte Carlo standard error
    terms: dict[str, float]  #: the parts that sum to the ELBO; empty if a stock ELBO measured it
    history: list[float]  #: the ELBO before each step of the winning start
    start_elbos: list[float]  #: where each start stood when it ended or was dropped
    #: The parameters and history of every start but the winner, as far as each was run.
    other_starts: list[tuple[dict[str, Tensor], list[float]]]
    converged: bool  #: whether the ELBO stopped rising before the steps ran out
    notes: list[str]  #: what the user should know: a fallback, no convergence, too few layers
    seconds: float = 0.0  #: how long the fit took
    #: For each image, the (N, T) probability that a superpixel lies in a region.
    responsibilities: list[np.ndarray] = field(default_factory=list)
    #: For each image, the (T, K) probability of each region's category, if there are categories.
    category_probs: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def solve(cls, model: Program, data: Any, options: Options) -> Self:
        """What `dpyseg.fit` does once it has chosen the class. It raises no warnings."""
        started, repeatable = time.perf_counter(), options.for_repeat()
        with isolated(options.seed):
            fit = cls._optimise(model, data, options)
        seconds = time.perf_counter() - started
        return replace(fit, declared=model, options=repeatable, seconds=seconds)

    @classmethod
    def _of_runs(
        cls, winner: Run, runs: list[Run], options: Options, elbos: list[float], **measured: Any
    ) -> Self:
        """The record of some finished runs, given fresh estimates of the winner's ELBO."""
        notes = [f"fitted with the stock {winner.fallback}"] if winner.fallback else []
        if not winner.converged:
            notes.append(f"did not converge in {len(winner.history)} steps: raise steps")
        return cls(
            declared=winner.model,
            options=options,
            data=winner.data,
            elbo=fmean(elbos),
            elbo_error=stdev(elbos) / math.sqrt(len(elbos)) if len(elbos) > 1 else 0.0,
            history=winner.history,
            start_elbos=[run.level for run in runs],
            other_starts=[(r.fitted()["params"], r.history) for r in runs if r is not winner],
            converged=winner.converged,
            notes=notes,
            **winner.fitted(),
            **measured,
        )

    @public
    def refit(self, seed: int, data: Any = None) -> Self:
        """Fit the same declaration with the same options, another seed and perhaps other data."""
        options = replace(self.options.for_repeat(), seed=seed)
        return self.solve(self.declared, data or self.data, options)

    @lazy_property
    def restarts(self) -> list[Self]:
        """This fit, then each of its other starts, run on until it converges."""
        return [self, *(self._resumed(*start) for start in self.other_starts)]

    def _resumed(
        self, params: dict[str, Tensor], history: list[float], callback: Callback | None = None
    ) -> Self:
        """One of `other_starts`, run on until it converges."""
        options = replace(
            self.options.for_repeat(), guide=self.guide, init=params, callback=callback
        )
        fit = self.solve(self.model, self.data, options)
        return replace(fit, history=history + fit.history)

    @public
    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Draws of every latent site from the guide, stacked on a first axis of length `count`."""
        check_count("count", count, 10**6)
        check_seed(seed)
        with isolated(seed):
            structure = structure_of(self.model, self.data)
            return sample_latents(self.model, self.guide, self.data, structure, count)

    def class_probs(self) -> list[np.ndarray]:
        """For each image, the (N, K) probability of each category or, without any, each region."""
        if not self.category_probs:
            return self.responsibilities
        return [r @ d for r, d in zip(self.responsibilities, self.category_probs, strict=True)]

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        elbo = f"{self.elbo:.1f} ± {self.elbo_error:.1f}"
        return f"Fit(elbo={elbo}, {state} after {len(self.history)} steps)"

    @classmethod
    @abstractmethod
    def _optimise(cls, model: Program, data: Any, options: Options) -> Self: ...

    @abstractmethod
    def held_out_score(self, histogram: str, seed: int = 0) -> float:
        """Refit with a fifth of the data hidden, and score the named counts or values on it.

        The score is in nats per word for multinomial counts. For values, and for counts under
        another likelihood, it is the log posterior predictive density per superpixel.
        """

    @abstractmethod
    def diagnose(self, seed: int = 0) -> Any:
        """Check the fit, and say which setting to change, and which way. Returns a `Diagnosis`."""

    @abstractmethod
    def to_arviz(self, draws: int = 100, seed: int = 0) -> Any:
        """The posterior, prior, predictions, pointwise log likelihood and data, for ArviZ.

        The fit is one chain of `draws` draws from its guide. Any start that ends in another
        segmentation with about the same ELBO is a further chain, with its labels matched.
        ``arviz.loo`` and ``arviz.compare`` need at least 25 draws, and give scores that do not
        depend on the weight of the data. Returns an ``xarray.DataTree``.
        """

    @abstractmethod
    def save(self, path: str | os.PathLike) -> None:
        """Write the declaration, the data and the parameters to one file, for `dpyseg.load`."""
