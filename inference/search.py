"""Finding a good mode: race the starts, then try to simplify the winner."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pyro.optim import ClippedAdam
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.inference.elbo import FastELBO, has_fast_bound, objections
from dpyseg.inference.initial import initial_params
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.options import Options
from dpyseg.inference.run import Run
from dpyseg.inference.starts import Start, find_starts, simplified, with_categories
from dpyseg.inference.summary import stock_elbo, summarise
from dpyseg.models.structure import Program, Structure
from dpyseg.preprocessing.data import Data

FAST_STEPS = 300
STOCK_STEPS = 500
#: After so many steps, starts more than so many nats per superpixel behind the best are dropped.
HEATS = ((8, 0.08), (14, 0.03))
SIMPLIFICATIONS = 3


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

    def best(self) -> Run:
        options = self.options
        if not isinstance(self.guide, Guide):
            if options.init is not None:
                raise ValueError("init needs one of dpyseg's guides; initialise your own yourself")
            return self._finish(self._chosen_run(self.guide))
        starts = [self.guide.starting_at(params) for params in self._initial_params(self.guide)]
        if options.optim is not None or options.loss is not None or not has_fast_bound(self.guide):
            # The caller's optimiser may hold state, so it gets one start: the middle one.
            return self._finish(self._chosen_run(starts[len(starts) // 2]))
        if not objections(self.structure, self.guide):
            return self._fast_search(starts, options.steps or FAST_STEPS)
        if any(image.labels.observed for image in self.structure.images):
            return self._finish(self._chosen_run(starts[0]))
        # The nearest model that the fast ELBO knows gives the stock one a good start.
        nearest = self._fast_search(starts, FAST_STEPS, approximate=True)
        self.runs.clear()
        run = self._chosen_run(nearest.guide)
        run.store = nearest.store
        return self._finish(run)

    def _initial_params(self, guide: Guide) -> list[Mapping[str, Tensor]]:
        init = self.options.init
        if init is None and guide.initial:
            return [guide.initial]
        if isinstance(init, Mapping):
            return [init]
        if init is None or isinstance(init, str):
            starts = find_starts(self.structure, self.data, init or "auto", self.rng)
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

    def _fast_search(self, starts: list[Guide], steps: int, approximate: bool = False) -> Run:
        runs = [self._fast_run(guide, approximate) for guide in starts]
        winner = self._race(runs, steps)
        if not isinstance(self.options.init, str | None) or self.options.init == "kmeans" or starts[0].initial is self.guide.initial:
            return winner  # the caller asked for this very start
        for _ in range(SIMPLIFICATIONS):
            found = summarise(winner, approximate=True).likeliest()
            start = simplified(self.structure, self.data, found)
            if not winner.converged or not start.simpler_than(found):
                break
            challenger = self._fast_run(starts[0].starting_at(initial_params(self.structure, start)), approximate)
            if self._race([winner, challenger], steps) is winner:
                break
            winner = challenger
        return winner

    def _race(self, runs: list[Run], steps: int) -> Run:
        for until, lead in (*HEATS, (steps, 0.0)):
            for run in runs:
                run.advance(min(until, steps))
            best = max(run.level for run in runs)
            runs = [run for run in runs if run.level >= best - lead * max(self.superpixels, 1000)]
        return runs[0]

    def _fast_run(self, guide: Guide, approximate: bool) -> Run:
        optim = NaturalGradient()
        return self._run(guide, optim, FastELBO(optim, approximate=approximate), quiet=approximate)

    def _chosen_run(self, guide: Program) -> Run:
        """With the caller's optimiser and loss, or stock ones."""
        optim, loss = self.options.optim, self.options.loss
        if loss is None:
            loss = FastELBO(optim) if isinstance(optim, NaturalGradient) else stock_elbo(self.structure)
        if optim is None and isinstance(loss, FastELBO):
            optim = loss.optim
        if optim is None:
            decay = 0.05 ** (1 / (self.options.steps or STOCK_STEPS))
            optim = ClippedAdam({"lr": 0.02 if isinstance(guide, Guide) else 0.1, "lrd": decay, "clip_norm": 1e6})
        return self._run(guide, optim, loss)

    def _run(self, guide: Program, optim: object, loss: object, quiet: bool = False) -> Run:
        tolerance = self.options.tolerance * self.superpixels
        callback = None if quiet else self.options.callback
        self.runs.append(Run(self.model, guide, self.data, optim, loss, tolerance, callback))  # type: ignore[arg-type]
        return self.runs[-1]

    def _finish(self, run: Run) -> Run:
        run.advance(self.options.steps or STOCK_STEPS)
        return run
