"""Finding a good mode with the fast ELBO: race the starts, then challenge the winner."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide
from dpyseg.guides.hyperparameters import LOC, SCALE_TRIL
from dpyseg.inference.bounds.categories import pooled
from dpyseg.inference.bounds.elbo import FastELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import beliefs
from dpyseg.inference.options import Options
from dpyseg.inference.run import Run, empty_store
from dpyseg.inference.search.category_moves import moved_categories
from dpyseg.inference.search.initial_params import believing
from dpyseg.inference.search.learned_shares import best_shares, store_of
from dpyseg.inference.search.recombination import recombined
from dpyseg.inference.search.starts import Labelling, reordered, simplified
from dpyseg.models.tracing.structure import Program, Structure, reread
from dpyseg.preprocessing.data import Data

#: A labelling, or the parameters of a guide.
Start = Labelling | Mapping[str, Tensor]

#: After so many steps, starts more than so many nats per superpixel behind the best are dropped.
PRUNING_SCHEDULE = ((5, 0.04), (9, 0.01))
#: `DPYGuide` moves a whole layer at once, so it takes longer steps and shows its level sooner.
DPY_PRUNING_SCHEDULE, DPY_STEP_SIZE = ((3, 0.04), (6, 0.005)), 0.7
#: Observed borders hold the labels still, so that runs hardly ever overtake one another.
BORDERS_PRUNING_SCHEDULE = ((3, 0.01), (5, 0.0))
#: With many superpixels as well, the first two steps show which start is the best.
HELD_PRUNING_SCHEDULE = ((1, 0.015), (2, 0.0))
#: Only the layers are then left to settle, which shorter steps do sooner from this gain down.
HELD_SLOWING_GAIN = 0.02
STEPS = 300
SIMPLIFICATIONS = 3
FIRST_JUMP = 0.5  # in a kernel's setting, on the real line
LEVEL_NOISE = 0.1  # nats between two runs in one mode, for each root of the number of superpixels


class Search:
    """Natural-gradient runs of one model on one data set."""

    def __init__(self, model: Program, data: Data, structure: Structure, options: Options) -> None:
        self.model, self.data, self.structure = model, data, structure
        self.options, self.steps = options, options.steps or STEPS
        self.runs: list[Run] = []
        self._starts: dict[Run, Start] = {}
        self._noise = LEVEL_NOISE * data.size**0.5
        self._held = all(image.held for image in structure.images)

    def best(self, guide: Guide, starts: list[Start], simplify: bool) -> Run:
        middle, shares = starts[len(starts) // 2], {}
        if isinstance(middle, Labelling):
            shares = best_shares(guide, self.data, self.structure, middle)
        starts = starts + (self._reordered(middle) if simplify else [])
        winner = self._race([self._run(guide, start, store=store_of(shares)) for start in starts])
        if self.structure.learned_numbers and len(starts) > 1 and winner.converged:
            # The first race was judged at the initial values, which should not decide the result.
            rivals = self._leaders([self._challenger(winner, start) for start in starts])
            if not (self._held and self._starts[rivals[0]] is self._starts[winner]):
                winner = self._race([winner, self._finished(rivals)])
        if len(starts) > 1 and winner.converged:
            winner = self._recombine(winner)
        for _ in range(SIMPLIFICATIONS if simplify and winner.converged else 0):
            found = Labelling.likeliest(*beliefs(winner, self.structure))
            start = simplified(self._centred(winner), self.data, found)
            if not start.simpler_than(found) or self._repeats(start, winner):
                break
            previous, winner = winner, self._race([winner, self._challenger(winner, start)])
            if winner is previous:
                break
        if simplify and winner.converged and _shares_all_appearances(self.structure):
            winner = self._move_categories(winner)
        for name in self._kernel_settings(winner):
            winner = self._jump(winner, name)
        return winner

    def _run(self, guide: Guide, start: Start, kept: Any = None, store: Any = None) -> Run:
        store = store or empty_store()
        guide = started(guide, self.data, start, kept or {}, store)
        optim = NaturalGradient(DPY_STEP_SIZE if isinstance(guide, DPYGuide) else 0.5)
        loss, options = FastELBO(optim, approximate=True, structure=self.structure), self.options
        run = Run(self.model, guide, self.data, optim, loss, options.tolerance, options.callback)
        run.store = store
        if self._held and isinstance(guide, DPYGuide) and not self.structure.gradient_sites:
            run.slowing_gain = max(run.tolerance, HELD_SLOWING_GAIN * self.data.size)
        self.runs.append(run)
        self._starts[run] = start
        return run

    def _repeats(self, start: Labelling, run: Run) -> bool:
        """Whether a start only takes back the specks that a run has added to its own.

        Under observed borders it would lead to the same place again.
        """
        own = self._starts[run]
        return self._held and isinstance(own, Labelling) and not start.simpler_than(own)

    def _centred(self, run: Run) -> Structure:
        with run.scope(), torch.no_grad():
            return run.guide.centred(self.data, self.structure)

    def _race(self, runs: list[Run]) -> Run:
        return self._finished(self._leaders(runs))

    def _finished(self, runs: list[Run]) -> Run:
        """The best of some runs, once all have converged."""
        for run in runs:
            run.advance(self.steps)
        return max(runs, key=lambda run: run.level)

    def _leaders(self, runs: list[Run]) -> list[Run]:
        """The runs that are left when the poor ones have been dropped."""
        size = max(self.data.size, 1000)  # small problems are cheap to see through
        schedule = DPY_PRUNING_SCHEDULE if isinstance(runs[0].guide, DPYGuide) else PRUNING_SCHEDULE
        level = not any(run.history for run in runs)  # a challenger needs time to catch up
        if level and schedule is DPY_PRUNING_SCHEDULE and self.structure.images[0].borders:
            schedule = HELD_PRUNING_SCHEDULE if self._held else BORDERS_PRUNING_SCHEDULE
        for until, lead in schedule:
            for run in runs:
                run.advance(min(until, self.steps))
            best = max(run.level for run in runs)
            runs = [run for run in runs if run.level >= best - lead * size]
        return runs

    def _move_categories(self, winner: Run) -> Run:
        """Try merging, deleting and splitting categories, while the regions stay as they are."""
        found, structure = beliefs(winner, self.structure), self._centred(winner)
        responsibilities, probs = ([*map(torch.from_numpy, group)] for group in found)
        regions = [
            pooled(*pair).cpu() for pair in zip(responsibilities, structure.images, strict=True)
        ]
        if moved := moved_categories(structure, regions, probs, self.options.seed):
            params = winner.fitted()["params"] | moved
            return self._race([winner, self._challenger(winner, params)])
        return winner

    def _reordered(self, start: Start) -> list[Start]:
        """A start with its layers in another order, if it has one. Potentials name the labels."""
        images = self.structure.images
        if not (isinstance(start, Labelling) and images[0].layers) or any(
            i.potentials for i in images
        ):
            return []
        other = reordered(self.data, start)
        return [] if other.same_as(start) else [other]

    def _recombine(self, winner: Run) -> Run:
        if start := recombined(winner, self.runs, self.structure):
            return self._finished([winner, self._challenger(winner, start)])
        return winner

    def _kernel_settings(self, run: Run) -> list[str]:
        """The hyperparameters that the layers' basis depends on."""
        here, names = self._centred(run), []
        basis = here.images[0].basis
        for name in [*here.hyperparameters, *here.learned_numbers] if basis else []:
            with run.scope(), torch.no_grad():
                value = here.sites[name].value if name in here.sites else pyro.param(name)
                there = reread(self.model, self.data, here, {name: 0.999 * value}).images[0].basis
            names += [name] if basis and there and not basis.loadings.equal(there.loadings) else []
        return names

    def _jump(self, winner: Run, name: str) -> Run:
        """Refit the same labels under other values of one of the kernel's settings.

        Sharp borders hold such a setting where it is, even against Newton's steps.
        """
        shift, losses = FIRST_JUMP, list[float]()
        while len(losses) < 4 and winner.converged:
            found = Labelling.likeliest(*beliefs(winner, self.structure))
            challenger = self._finished([self._challenger(winner, found, {name: shift})])
            if (loss := winner.level - challenger.level) < -self._noise:
                winner, losses = challenger, losses[: len(losses) // 2 * 2]
                continue
            losses.append(loss)
            if len(losses) == 2 and _gain_between(*losses) < self._noise:
                break
            shift *= -1 if len(losses) % 2 else -0.4
        return winner

    def _challenger(self, winner: Run, start: Start, shifts: Mapping[str, float] = {}) -> Run:
        """A run from a new start that inherits the winner's hyperparameters, shifted."""
        learned = {
            name: (value.detach() + shifts.get(name, 0.0)).requires_grad_()
            for name, value in winner.store["params"].items()
            if not name.startswith(winner.guide.prefix)
        }
        rules = {name: winner.store["constraints"][name] for name in learned}
        fitted = winner.fitted()["params"] if self.structure.hyperparameters else {}
        kept = {name: fitted[name] for name in (LOC, SCALE_TRIL) if name in fitted}
        if LOC in kept:
            moves = [shifts.get(name, 0.0) for name in self.structure.hyperparameters]
            kept[LOC] = kept[LOC] + kept[LOC].new_tensor(moves)
        run = self._run(winner.guide, start, kept, {"params": learned, "constraints": rules})
        assert isinstance(run.optim, NaturalGradient)
        # They move again only if this run takes the lead.
        run.optim.hyperparameters.settled_below = winner.level + self._noise
        return run


def started(
    guide: Guide, data: Data, start: Start, kept: Mapping[str, Tensor], store: Any
) -> Guide:
    """A guide at a start, for a model whose own parameters are those in `store`."""
    if not isinstance(start, Labelling):
        return guide.starting_at(start)
    scratch: Any = {part: dict(entries) for part, entries in store.items()}
    with pyro.get_param_store().scope(scratch):
        return believing(guide, data, start, kept)


def _gain_between(first: float, second: float) -> float:
    """The most that a parabola gains between two equal and opposite jumps, given what they lose."""
    if 2 * (first + second) <= abs(first - second):  # its peak does not lie between them
        return -min(first, second)
    return (first - second) ** 2 / (8 * (first + second))


def _shares_all_appearances(structure: Structure) -> bool:
    """Whether this is a plain hierarchy, in which every image observes the same categories."""
    sites = list(structure.appearances)
    given = any(site.observed for site in sites)
    return bool(structure.category_sticks and not (structure.fallback_reasons or given)) and all(
        [each.appearance for each in image.observations] == sites
        and not (image.random_terms or (image.categories and image.categories.observed))
        for image in structure.images
    )
