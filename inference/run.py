"""One SVI optimisation, in a parameter store of its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean, stdev
from typing import Any

import pyro
import torch
from pyro.infer import SVI
from pyro.optim import PyroOptim

from dpyseg.inference.bounds.elbo import FastELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.pairing import at_params, reading
from dpyseg.models.isolation import seeded
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing.data import Data

#: Called after every SVI step, with that step's number within its start and its ELBO.
Callback = Callable[[int, float], None]

WINDOW = 2  # natural-gradient steps over which the ELBO is averaged
TRIAL_STEPS = 150  # of Adam, to see whether a stock fit has more to gain


def empty_store() -> Any:
    return {"params": {}, "constraints": {}}


class Run:
    """SVI that can be paused.

    `tolerance` is the gain, in nats a step and superpixel, that counts as none.
    """

    def __init__(
        self,
        model: Program,
        guide: Any,
        data: Any,
        optim: PyroOptim,
        loss: Any,
        tolerance: float,
        callback: Callback | None = None,
    ) -> None:
        self.model, self.guide, self.data = model, guide, data
        self.optim, self.callback = optim, callback
        self.tolerance = tolerance * data.size
        self.slowing_gain = self.tolerance  #: in nats a step, below which the steps are shortened
        self.history: list[float] = []
        self.converged = False
        self.fallback = ""  # the stock ELBO that had to be used and why, if one had
        self.store: Any = empty_store()
        self._svi = SVI(model, guide, optim, loss)
        self._slowed_at: int | None = None

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make this run's parameters the ones in Pyro's store."""
        with pyro.get_param_store().scope(self.store):
            yield

    @property
    def level(self) -> float:
        """The latest ELBO, a little smoothed."""
        return fmean(self.history[-2:]) if self.history else -math.inf

    def fitted(self) -> dict[str, Any]:
        """The `model`, `guide` and `params` as they stand, carried out of this run's store."""
        with self.scope():
            stored = {name: x.detach().clone() for name, x in pyro.get_param_store().items()}
        return at_params(self.model, self.guide, stored, self.store["constraints"])

    def advance(self, until: int) -> None:
        """Step until the run has converged or has taken `until` steps in all."""
        natural = isinstance(self.optim, NaturalGradient)
        with self.scope():
            while len(self.history) < until and not self.converged:
                step, elbo = len(self.history), -self._svi.step(self._next_batch())
                if not math.isfinite(elbo):
                    raise FloatingPointError(f"the ELBO is {elbo} at step {step + 1}")
                self.history.append(elbo)
                if self.callback:
                    self.callback(step, elbo)
                if natural:
                    self._watch_plateau()
        if not natural:
            self.converged = self._has_levelled_off()

    def _next_batch(self) -> Any:
        return self.data

    def _watch_plateau(self) -> None:
        """At the first plateau shorten the steps, whose noise may cause it; stop at the next."""
        recent = self.history[self._slowed_at or 0 :][-2 * WINDOW :]
        optim: Any = self.optim
        if len(recent) < 2 * WINDOW or not optim.hyperparameters.settled:
            return
        least = self.slowing_gain if self._slowed_at is None else self.tolerance
        if fmean(recent[WINDOW:]) - fmean(recent[:WINDOW]) < WINDOW * least:
            if self._slowed_at is not None:
                swinging = max(recent) - min(recent) > 20 + 20 * self.tolerance
                if swinging or optim.hyperparameters.reopen():
                    return
            self.converged = self._slowed_at is not None
            self._slowed_at = len(self.history) - WINDOW + 1
            optim.step_size /= 2

    def _has_levelled_off(self) -> bool:
        """Whether the last fifth of a noisy history gained nothing clear over the fifth before."""
        window = len(self.history) // 5
        if window < 10:
            return False
        before, after = self.history[-2 * window : -window], self.history[-window:]
        noise = stdev(after) * math.sqrt(2 / window)
        return fmean(after) - fmean(before) < 3 * noise + 10 * self.tolerance


def remaining_gain(
    model: Program, guide: Program, data: Data, stock: tuple[PyroOptim, Any] | None = None
) -> float:
    """What further steps clearly gain: natural-gradient ones, or those of a `stock` pair.

    An optimiser whose steps are too short looks as level as one that has arrived. The parameters,
    which are those in Pyro's store, are put back afterwards.
    """
    natural = NaturalGradient(learning_rate=0)
    optim, loss = stock or (natural, FastELBO(natural, structure=reading(model, guide, data)))

    def levels() -> list[float]:
        with seeded(0):  # the same draws before and after cancel most of the noise
            return [-loss.loss(model, guide, data) for _ in range(30 if stock else 4)]

    before, trial = levels(), Run(model, guide, data, optim, loss, tolerance=-math.inf)
    trial.store = pyro.get_param_store().get_state()
    saved = [(param, param.detach().clone()) for param in trial.store["params"].values()]
    trial.advance(TRIAL_STEPS if stock else 10)
    gains = [new - old for old, new in zip(before, levels(), strict=True)]
    with torch.no_grad():
        for param, value in saved:
            param.copy_(value)
    return fmean(gains) - (2 * stdev(gains) / math.sqrt(len(gains)) if stock else 0)
