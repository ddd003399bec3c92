"""Finding a good mode with the fast ELBO: race the starts, then challenge the winner."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch

from dpyseg.guides import DPYGuide, Guide
from dpyseg.inference.bounds.elbo import FastELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import beliefs
from dpyseg.inference.options import Options
from dpyseg.inference.run import Run
from dpyseg.inference.search.category_moves import moved_categories
from dpyseg.inference.search.initial_params import initial_params
from dpyseg.inference.search.starts import Labelling, simplified
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.data import Data

#: After so many steps, starts more than so many nats per superpixel behind the best are dropped.
PRUNING_SCHEDULE = ((5, 0.04), (9, 0.01))
#: `DPYGuide` moves a whole layer at once, so it takes longer steps and shows its level sooner.
DPY_PRUNING_SCHEDULE, DPY_STEP_SIZE = ((3, 0.04), (6, 0.005)), 0.7
STEPS = 300
SIMPLIFICATIONS = 3
FIRST_LOG_STEP = 0.5  # the first step in the logarithm of a learned kernel setting


class Search:
    """Natural-gradient runs of one model on one data set."""

    def __init__(self, model: Program, data: Data, options: Options) -> None:
        self.model, self.data, self.structure = model, data, structure_of(model, data)
        self.options, self.steps = options, options.steps or STEPS
        self.runs: list[Run] = []
        self._kernel_settings = _kernel_settings(self.structure)

    def best(self, starts: list[Guide], simplify: bool) -> Run:
        winner = self._race([self._run(guide) for guide in starts])
        for _ in range(SIMPLIFICATIONS if simplify and winner.converged else 0):
            found = Labelling.likeliest(*beliefs(winner))
            start = simplified(self.structure, self.data, found)
            if not start.simpler_than(found):
                break
            previous, winner = winner, self._race([winner, self._challenger(winner, start, {})])
            if winner is previous:
                break
        if simplify and winner.converged and _shares_all_appearances(self.structure):
            winner = self._move_categories(winner)
        for name in self._kernel_settings:
            winner = self._search_setting(winner, name)
        return winner

    def _run(self, guide: Guide) -> Run:
        step_size = DPY_STEP_SIZE if isinstance(guide, DPYGuide) else 0.5
        optim, options = NaturalGradient(step_size, stiff=self._kernel_settings), self.options
        loss = FastELBO(optim, approximate=bool(self.structure.fallback_reasons))
        run = Run(self.model, guide, self.data, optim, loss, options.tolerance, options.callback)
        self.runs.append(run)
        return run

    def _race(self, runs: list[Run]) -> Run:
        size = max(self.data.size, 1000)  # small problems are cheap to see through
        schedule = DPY_PRUNING_SCHEDULE if isinstance(runs[0].guide, DPYGuide) else PRUNING_SCHEDULE
        for until, lead in (*schedule, (self.steps, 0.0)):
            for run in runs:
                run.advance(min(until, self.steps))
            best = max(run.level for run in runs)
            runs = [run for run in runs if run.level >= best - lead * size]
        return runs[0]

    def _move_categories(self, winner: Run) -> Run:
        """Try merging, deleting and splitting categories, while the regions stay as they are."""
        responsibilities, probs = ([*map(torch.from_numpy, group)] for group in beliefs(winner))
        with winner.scope():
            structure = structure_of(self.model, self.data)
        pairs = zip(responsibilities, structure.images, strict=True)
        regions = [own.T @ image.evidence.detach().cpu() for own, image in pairs]
        if moved := moved_categories(structure, regions, probs, self.options.seed):
            params = winner.fitted()["params"] | moved
            return self._race([winner, self._challenger(winner, params, {})])
        return winner

    def _search_setting(self, winner: Run, name: str) -> Run:
        """Search along one of the kernel's settings.

        Fitted layers hold such a setting where it is: any change moves every border at once, so
        gradients creep. Refitting the same labels under another value does not.
        """
        shift, misses = FIRST_LOG_STEP, 0
        while misses < 4 and winner.converged:
            found = Labelling.likeliest(*beliefs(winner))
            challenger = self._challenger(winner, found, {name: shift})
            challenger.advance(self.steps)
            if challenger.level > winner.level:
                winner = challenger
            else:
                misses += 1
                shift *= -1 if misses % 2 else -0.4
        return winner

    def _challenger(self, winner: Run, start: Labelling | dict, shifts: Mapping[str, float]) -> Run:
        """A run from a new start that inherits the winner's learned hyperparameters, shifted."""
        assert isinstance(winner.guide, Guide)
        learned = {
            name: (value.detach() + shifts.get(name, 0.0)).requires_grad_()
            for name, value in winner.store["params"].items()
            if not name.startswith(winner.guide.prefix)
        }
        constraints = {name: winner.store["constraints"][name] for name in learned}
        store: Any = {"params": learned, "constraints": constraints}
        if isinstance(start, Labelling):
            with pyro.get_param_store().scope(store):
                start = initial_params(structure_of(self.model, self.data), start)
        run = self._run(winner.guide.starting_at(start))
        run.store = store
        return run


def _shares_all_appearances(structure: Structure) -> bool:
    """Whether this is a plain hierarchy, in which every image observes the same categories."""
    return bool(structure.category_sticks and not structure.fallback_reasons) and all(
        [h.appearance for h in image.histograms] == structure.appearances
        for image in structure.images
    )


def _kernel_settings(structure: Structure) -> list[str]:
    """The names of the scalar parameters that the layers' basis depends on."""
    basis = structure.images[0].basis
    params = {name: p for name, p in pyro.get_param_store().named_parameters() if p.numel() == 1}
    if basis is None or not basis.loadings.requires_grad or not params:
        return []
    slopes = torch.autograd.grad(basis.loadings.sum(), list(params.values()), allow_unused=True)
    return [name for name, slope in zip(params, slopes, strict=True) if slope is not None]
