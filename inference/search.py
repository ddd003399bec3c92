"""Finding a good mode with the fast ELBO: race the starts, then challenge the winner."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch

from dpyseg.guides import DPYGuide, Guide
from dpyseg.inference.elbo import FastELBO
from dpyseg.inference.initial import initial_params
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.run import Callback, Run
from dpyseg.inference.starts import Start, simplified
from dpyseg.inference.summary import summarise
from dpyseg.models.reading import structure_of
from dpyseg.models.structure import Program, Structure
from dpyseg.preprocessing.data import Data

#: After so many steps, starts more than so many nats per superpixel behind the best are dropped.
HEATS = ((5, 0.04), (9, 0.01))
#: `DPYGuide` moves a whole layer at once, so it takes longer steps and shows its level sooner.
JOINT_HEATS, JOINT_STEP = ((3, 0.04), (6, 0.005)), 0.7
SIMPLIFICATIONS = 3
JUMP = 0.5  # the first step in the logarithm of a learned kernel setting


class Search:
    """Natural-gradient runs of one model on one data set, each of at most `steps` steps."""

    def __init__(
        self,
        model: Program,
        data: Data,
        steps: int,
        tolerance: float,
        callback: Callback | None = None,
    ) -> None:
        self.model, self.data, self.structure = model, data, structure_of(model, data)
        self.steps, self.tolerance, self.callback = steps, tolerance, callback
        self.runs: list[Run] = []
        self._kernel_settings = _kernel_settings(self.structure)

    def best(self, starts: list[Guide], simplify: bool) -> Run:
        winner = self._race([self._run(guide) for guide in starts])
        for _ in range(SIMPLIFICATIONS if simplify and winner.converged else 0):
            found = summarise(winner, rough=True).likeliest()
            start = simplified(self.structure, self.data, found)
            if not start.simpler_than(found):
                break
            previous, winner = winner, self._race([winner, self._challenger(winner, start, {})])
            if winner is previous:
                break
        for name in self._kernel_settings:
            winner = self._jump(winner, name)
        return winner

    def _run(self, guide: Guide) -> Run:
        optim = NaturalGradient(
            JOINT_STEP if isinstance(guide, DPYGuide) else 0.5, stiff=self._kernel_settings
        )
        loss = FastELBO(optim, approximate=bool(self.structure.objections))
        self.runs.append(
            Run(self.model, guide, self.data, optim, loss, self.tolerance, self.callback)
        )
        return self.runs[-1]

    def _race(self, runs: list[Run]) -> Run:
        size = max(self.data.size, 1000)  # small problems are cheap to see through
        heats = JOINT_HEATS if isinstance(runs[0].guide, DPYGuide) else HEATS
        for until, lead in (*heats, (self.steps, 0.0)):
            for run in runs:
                run.advance(min(until, self.steps))
            best = max(run.level for run in runs)
            runs = [run for run in runs if run.level >= best - lead * size]
        return runs[0]

    def _jump(self, winner: Run, name: str) -> Run:
        """Search along one of the kernel's settings.

        Fitted layers hold such a setting where it is: any change moves every border at once, so
        gradients creep. Refitting the same labels under another value does not.
        """
        shift, misses = JUMP, 0
        while misses < 4 and winner.converged:
            challenger = self._challenger(
                winner, summarise(winner, rough=True).likeliest(), {name: shift}
            )
            challenger.advance(self.steps)
            if challenger.level > winner.level:
                winner = challenger
            else:
                misses += 1
                shift *= -1 if misses % 2 else -0.4
        return winner

    def _challenger(self, winner: Run, start: Start, shifts: Mapping[str, float]) -> Run:
        """A run from a new start that inherits the winner's learned hyperparameters, shifted."""
        assert isinstance(winner.guide, Guide)
        learned = {
            name: (value.detach() + shifts.get(name, 0.0)).requires_grad_()
            for name, value in winner.store["params"].items()
            if not name.startswith(winner.guide.prefix)
        }
        constraints = {name: winner.store["constraints"][name] for name in learned}
        store: Any = {"params": learned, "constraints": constraints}
        with pyro.get_param_store().scope(store):
            params = initial_params(structure_of(self.model, self.data), start)
        run = self._run(winner.guide.starting_at(params))
        run.store = store
        return run


def _kernel_settings(structure: Structure) -> list[str]:
    """The names of the scalar parameters that the layers' basis depends on."""
    basis = structure.images[0].basis
    params = {name: p for name, p in pyro.get_param_store().named_parameters() if p.numel() == 1}
    if basis is None or not basis.loadings.requires_grad or not params:
        return []
    slopes = torch.autograd.grad(basis.loadings.sum(), list(params.values()), allow_unused=True)
    return [name for name, slope in zip(params, slopes, strict=True) if slope is not None]
