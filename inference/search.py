"""Finding a good mode: race the starts, then try to simplify the winner."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.optim import ClippedAdam, PyroOptim
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.inference.elbo import FastELBO, has_fast_bound, objections
from dpyseg.inference.initial import initial_params
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.options import Options
from dpyseg.inference.run import Run
from dpyseg.inference.starts import Start, find_starts, simplified, with_categories
from dpyseg.inference.summary import stock_elbo, summarise
from dpyseg.models.reading import structure_of
from dpyseg.models.structure import Program, Structure
from dpyseg.preprocessing.data import Data

FAST_STEPS = 300
STOCK_STEPS = 500
#: After so many steps, starts more than so many nats per superpixel behind the best are dropped.
HEATS = ((5, 0.04), (9, 0.01))
SIMPLIFICATIONS = 3
JUMP = 0.5  # the first step in the logarithm of a learned kernel setting


@dataclass
class Search:
    """The runs of one fit."""

    model: Program
    guide: Program
    data: Data
    structure: Structure
    options: Options

    def __post_init__(self) -> None:
        self.runs: list[Run] = []
        self.superpixels = sum(map(len, self.data))
        self.rng = np.random.default_rng(self.options.seed)
        self.init = self.options.init
        if self.init is None:
            default = getattr(poutine.unwrap(self.model), "default_init", "auto")
            self.init = (
                self.guide.initial
                if isinstance(self.guide, Guide) and self.guide.initial
                else default
            )
        self.inexact = bool(objections(self.structure, self.guide))
        self.fast_steps = FAST_STEPS if self.inexact else self.options.steps or FAST_STEPS
        self.kernel_settings = _kernel_settings(self.structure)

    def best(self) -> Run:
        options = self.options
        if not isinstance(self.guide, Guide):
            if options.init is not None:
                raise ValueError("init needs one of dpyseg's guides; initialise your own yourself")
            return self._finish(self._chosen_run(self.guide))
        starts = [self.guide.starting_at(params) for params in self._initial_params()]
        if options.optim is not None or options.loss is not None or not has_fast_bound(self.guide):
            # The caller's optimiser may hold state, so it gets one start: the middle one.
            return self._finish(self._chosen_run(starts[len(starts) // 2]))
        if not self.inexact:
            return self._fast_search(starts)
        if any(image.labels.observed for image in self.structure.images):
            return self._finish(self._chosen_run(starts[0]))
        # The nearest model that the fast ELBO knows gives the stock one a good start.
        nearest = self._fast_search(starts)
        self.runs.clear()
        run = self._chosen_run(nearest.guide)
        run.store = nearest.store
        return self._finish(run)

    def _initial_params(self) -> list[Mapping[str, Tensor]]:
        init: Any = self.init
        if isinstance(init, Mapping):
            return [init]
        if isinstance(init, str):
            starts = find_starts(self.structure, self.data, init, self.rng)
        else:
            starts = [self._given_start([init] if isinstance(init, np.ndarray) else list(init))]
        return [initial_params(self.structure, start) for start in starts]

    def _given_start(self, labels: list[np.ndarray]) -> Start:
        labels = [np.asarray(own) for own in labels]
        shapes = [(len(scene),) for scene in self.data]
        if [own.shape for own in labels] != shapes:
            raise ValueError(f"init needs one label per superpixel: arrays of shapes {shapes}")
        for own, image in zip(labels, self.structure.images, strict=True):
            if own.dtype.kind not in "iu" or own.min() < 0 or own.max() >= image.size:
                raise ValueError(f"init labels must be whole numbers from 0 to {image.size - 1}")
        return with_categories(self.structure, labels, self.rng)

    def _fast_search(self, starts: list[Guide]) -> Run:
        winner = self._race([self._fast_run(guide) for guide in starts])
        # A caller who chose where to start gets the mode that lies there.
        chosen = not (isinstance(self.init, str) and self.init == "auto")
        for _ in range(0 if chosen else SIMPLIFICATIONS):
            found = summarise(winner, approximate=True).likeliest()
            start = simplified(self.structure, self.data, found)
            if not (winner.converged and start.simpler_than(found)):
                break
            previous, winner = winner, self._challenge(winner, start)
            if winner is previous:
                break
        for name in self.kernel_settings:
            winner = self._jump(winner, name)
        return winner

    def _jump(self, winner: Run, name: str) -> Run:
        """Search along one of the kernel's settings.

        Fitted layers hold such a setting where it is: any change moves every border at once, so
        gradients creep. Refitting the same labels under another value does not.
        """
        shift, misses = JUMP, 0
        while misses < 4 and winner.converged:
            start = summarise(winner, approximate=True).likeliest()
            previous, winner = winner, self._challenge(winner, start, {name: shift})
            if winner is previous:
                misses += 1
                shift *= -1 if misses % 2 else -0.4
        return winner

    def _challenge(
        self, winner: Run, start: Start, shifts: Mapping[str, float] | None = None
    ) -> Run:
        """Race the winner against a new start that inherits its hyperparameters, shifted."""
        assert isinstance(winner.guide, Guide)
        learned = {
            name: (value.detach() + (shifts or {}).get(name, 0.0)).requires_grad_()
            for name, value in winner.store["params"].items()
            if not name.startswith(winner.guide.prefix)
        }
        store: Any = {
            "params": learned,
            "constraints": {n: winner.store["constraints"][n] for n in learned},
        }
        with pyro.get_param_store().scope(store):
            params = initial_params(structure_of(self.model, self.data), start)
        challenger = self._fast_run(winner.guide.starting_at(params))
        challenger.store = store
        if shifts:  # it starts far behind, and a heat would always drop it
            challenger.advance(self.fast_steps)
        return self._race([winner, challenger])

    def _race(self, runs: list[Run]) -> Run:
        steps = self.fast_steps
        for until, lead in (*HEATS, (steps, 0.0)):
            for run in runs:
                run.advance(min(until, steps))
            best = max(run.level for run in runs)
            runs = [run for run in runs if run.level >= best - lead * max(self.superpixels, 1000)]
        return runs[0]

    def _fast_run(self, guide: Guide) -> Run:
        optim = NaturalGradient(stiff=self.kernel_settings)
        return self._run(
            guide, optim, FastELBO(optim, approximate=self.inexact), quiet=self.inexact
        )

    def _chosen_run(self, guide: Program) -> Run:
        """With the caller's optimiser and loss, or stock ones."""
        optim, loss = self.options.optim, self.options.loss
        if loss is None:
            loss = (
                FastELBO(optim)
                if isinstance(optim, NaturalGradient)
                else stock_elbo(self.structure)
            )
        if optim is None and isinstance(loss, FastELBO):
            optim = loss.optim
        if optim is None:
            optim = _decaying_adam(self.options.steps or STOCK_STEPS)
        return self._run(guide, optim, loss)

    def _run(self, guide: Program, optim: PyroOptim, loss: Any, quiet: bool = False) -> Run:
        tolerance = self.options.tolerance * self.superpixels
        callback = None if quiet else self.options.callback
        self.runs.append(Run(self.model, guide, self.data, optim, loss, tolerance, callback))
        return self.runs[-1]

    def _finish(self, run: Run) -> Run:
        run.advance(self.options.steps or STOCK_STEPS)
        return run


def _kernel_settings(structure: Structure) -> list[str]:
    """The names of the scalar parameters that the layers' basis depends on."""
    basis = structure.images[0].basis if structure.images else None
    if basis is None or not basis.loadings.requires_grad:
        return []
    params = {name: p for name, p in pyro.get_param_store().named_parameters() if p.numel() == 1}
    slopes = (
        torch.autograd.grad(
            basis.loadings.sum(), list(params.values()), allow_unused=True, retain_graph=True
        )
        if params
        else ()
    )
    return [name for name, slope in zip(params, slopes, strict=True) if slope is not None]


def _decaying_adam(steps: int) -> PyroOptim:
    def settings(name: str) -> dict[str, Any]:
        # The entries of a Cholesky factor are many and small, and noise in them costs the most.
        rate = 0.01 if name.endswith("scale_tril") else 0.1
        return {"lr": rate, "lrd": 0.02 ** (1 / steps), "betas": (0.9, 0.99), "clip_norm": 1e6}

    return ClippedAdam(settings)
