"""The loss through which SVI fits the collection's segmentation models."""

import math

import pyro
import torch
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.guides.hyperparameters import HyperparameterFactor
from dpyseg.inference.bounds.closed_form import ClosedFormELBO
from dpyseg.inference.bounds.evaluation import REGION_BOUNDS, Evaluation
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.bounds.terms import Assignment
from dpyseg.inference.bounds.trials import Trials
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.data import Data


def has_fast_bound(guide: Program) -> bool:
    """Whether the guide is one of the collection's, unchanged."""
    return (
        isinstance(guide, Guide)
        and type(guide).__call__ is Guide.__call__
        and type(guide).sample_regions in REGION_BOUNDS
    )


def fallback_reasons(structure: Structure, guide: Program) -> list[str]:
    """Why `FastELBO` does not apply to this model and guide. Empty if it does."""
    if structure.fallback_reasons:
        return structure.fallback_reasons
    if not has_fast_bound(guide):
        return ["the guide is not one of dpyseg's"]
    return []


class FastELBO(ClosedFormELBO):
    """The bound of `TraceEnum_ELBO` for the collection's models and guides, with far less noise.

    It reads the priors and the evidence from the model's trace, and refuses a model that it
    cannot account for in full. Given a `NaturalGradient`, it works out that optimiser's steps;
    without one it computes ordinary gradients, for any optimiser.

    With ``approximate=True`` it passes over what it cannot account for. That is no bound on
    such a model, and serves only to find a good start for a stock ELBO. With ``local=True`` the
    appearance and the category sticks stay as they are, and their terms are left out. Given a
    `structure`, it trusts that reading, and does not sort the model's sites anew at each step.
    """

    def __init__(
        self,
        optim: NaturalGradient | None = None,
        *,
        approximate: bool = False,
        local: bool = False,
        structure: Structure | None = None,
    ) -> None:
        super().__init__(optim)
        self.approximate, self.local, self.structure = approximate, local, structure
        self._latest = -math.inf

    def differentiable_loss(self, model: Program, guide: Guide, data: Data) -> Tensor:
        return -self.evaluate(model, guide, data).elbo

    def evaluate(self, model: Program, guide: Guide, data: Data) -> Evaluation:
        """An unbiased estimate, at one draw of the hyperparameters."""
        structure = guide.centred(data, self._checked(model, guide, data), model)
        trials = Trials(model, guide, data, structure, self.local, stepping=False)
        if not structure.hyperparameters:
            return trials.evaluate({})[0]
        factor = HyperparameterFactor(guide, structure)
        noise = torch.randn_like(factor.loc)
        point = factor.loc + factor.scale_tril @ noise
        evaluation = trials.evaluate(factor.values(point))[0]
        evaluation.terms["added sites"] += factor.log_jacobian(point) - factor.log_density(noise)
        return evaluation

    def loss_and_grads(self, model: Program, guide: Guide, data: Data) -> float:
        if self.optim is None:
            loss = self.differentiable_loss(model, guide, data)
            loss.backward()
            return loss.item()
        structure = self._checked(model, guide, data)
        searching = structure.hyperparameters or structure.learned_numbers
        due = searching and self.optim.hyperparameters.due(self._latest, data.size)
        with torch.set_grad_enabled(
            bool(structure.params) and not (structure.learned_numbers or due)
        ):
            structure = guide.centred(data, structure, model)
            trials = Trials(model, guide, data, structure, self.local, stepping=True)
            values, moves = self.optim.hyperparameters.step(trials) if due else ({}, [])
            evaluation, carried = trials.evaluate(values)
            loss = -evaluation.elbo
        moves += _stored(carried, evaluation.step(self.optim.step_size, self.optim.paces))
        self.optim.pending, self._latest = moves, -loss.item()
        if loss.requires_grad:
            loss.backward()
        if structure.hyperparameters:
            with torch.no_grad():  # Laplace's estimate of the rest, which needs no further draws
                factor = HyperparameterFactor(guide, structure)
                rest = factor.log_jacobian(factor.loc) - factor.log_density(0 * factor.loc)
            self._latest += rest.item()
        return -self._latest

    def _checked(self, model: Program, guide: Guide, data: Data) -> Structure:
        structure = self.structure or structure_of(model, data)
        reasons = fallback_reasons(structure, guide)
        if reasons and not self.approximate:
            raise ValueError(f"FastELBO does not apply, because {reasons[0]}: use TraceEnum_ELBO")
        if not guide.suits(structure):
            raise ValueError(f"{type(guide).__name__} does not suit this model")
        return structure


def _stored(guide: Guide, moves: list[Assignment]) -> list[Assignment]:
    """A carried guide's moves, aimed at the stored parameters that its overrides stand for."""
    store = pyro.get_param_store()
    params = {id(value): store[guide.prefix + name] for name, value in guide.overrides.items()}
    return [move._replace(param=params.get(id(move.param), move.param)) for move in moves]
