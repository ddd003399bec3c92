"""Where a learned discount starts, or any other learned number between 0 and 1."""

from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.inference.bounds.trials import Trials
from dpyseg.inference.run import empty_store
from dpyseg.inference.search.initial_params import believing
from dpyseg.inference.search.starts import Labelling
from dpyseg.models.isolation import seeded
from dpyseg.models.tracing.structure import Structure
from dpyseg.preprocessing.data import Data

CANDIDATES = (0.1, 0.3, 0.5, 0.7, 0.9)


def best_shares(
    guide: Guide, data: Data, structure: Structure, start: Labelling
) -> dict[str, Tensor]:
    """For each such number, the value from its whole range that suits a labelling best.

    Its declared value would decide which segmentation wins, and so where the number itself ends.
    From near 1 a discount would also reach a local optimum, in which the unused layers take all of
    the last region for free.
    """
    shares = _halves(guide, data, structure)

    @torch.no_grad()
    def level(trial: dict[str, Tensor]) -> float:
        with pyro.get_param_store().scope(store_of(trial)), seeded(0):
            own = believing(guide, data, start, {})
            centred = own.centred(data, structure)
            trials = Trials(own.model, own, data, centred, local=False, stepping=False)
            return trials.evaluate({})[0].elbo.item()

    for name in list(shares):
        trials = [shares | {name: torch.full_like(shares[name], x)} for x in CANDIDATES]
        shares = max(trials, key=level)
    return shares


@torch.no_grad()
def at_middle_shares(guide: Guide, data: Data, structure: Structure) -> Structure:
    """The structure to make starts from. They must not follow an initial value."""
    if not (shares := _halves(guide, data, structure)):
        return structure
    with pyro.get_param_store().scope(store_of(shares)):
        return guide.starting_at({}).centred(data, structure)


def _halves(guide: Guide, data: Data, structure: Structure) -> dict[str, Tensor]:
    """Each such number, at one half."""
    if not structure.learned_numbers:
        return {}
    with pyro.get_param_store().scope() as declared, torch.no_grad():
        guide.starting_at({}).centred(data, structure)
    rules = declared["constraints"]
    names = [n for n in structure.learned_numbers if rules[n] is constraints.unit_interval]
    return {name: torch.full_like(declared["params"][name], 0.5) for name in names}


def store_of(shares: dict[str, Tensor]) -> Any:
    """A new parameter store that holds only these numbers."""
    with pyro.get_param_store().scope(empty_store()) as store:
        for name, value in shares.items():
            pyro.param(name, value.clone(), constraints.unit_interval)
    return store
