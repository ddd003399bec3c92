"""Choosing a guide for a model, and keeping both at their fitted parameters afterwards."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyro import poutine
from pyro.distributions.constraints import Constraint
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoNormal
from pyro.poutine.messenger import Messenger
from torch import Tensor

from dpyseg.guides import DPYGuide, HPYGuide, ThesisGuide
from dpyseg.guides.base import BaseGuide, unique_prefix
from dpyseg.models.layers import LayeredModel
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import Program


def pair(model: Program, guide: type[BaseGuide] | Program | None, data: Any) -> tuple[Program, Any]:
    """The model in the form that its guide needs, and that guide."""
    family = guide if isinstance(guide, type) else type(guide)
    if isinstance(model, LayeredModel) and issubclass(family, ThesisGuide):
        model = model if model.explicit_layers else replace(model, explicit_layers=True)
    structure = structure_of(model, data)
    if guide is None:
        guide = next((g for g in (DPYGuide, ThesisGuide, HPYGuide) if g.suits(structure)), None)

    if isinstance(guide, type) and issubclass(guide, BaseGuide):
        guide = guide(model)
    if isinstance(guide, BaseGuide):
        guide = guide.starting_at(guide.initial, model)
        guide.structure(data)  # refuses a model that it does not suit
        unguided = structure.others
    else:
        unguided = list(structure.sites.values())
    discrete = [s.name for s in unguided if not s.observed and s.prior.has_enumerate_support]
    if guide is None or isinstance(guide, type):
        guide = (guide or AutoNormal)(poutine.block(model, hide=discrete) if discrete else model)
    # Discrete sites that the guide leaves out are summed over exactly.
    return (config_enumerate(model) if discrete else model), guide


def at_params(
    model: Program,
    guide: Program,
    stored: Mapping[str, Tensor],
    constraints: Mapping[str, Constraint],
) -> dict[str, Any]:
    """A `model` and `guide` that start at the values from a param store, and those `params`."""
    keep = _FittedParams(stored, constraints)
    if not isinstance(guide, BaseGuide):
        return {"model": keep(model), "guide": keep(guide), "params": dict(stored)}
    params = {name.removeprefix(guide.prefix): value for name, value in stored.items()}
    if not all(name.startswith(guide.prefix) for name in stored):
        model = keep(model)
    return {"model": model, "guide": guide.starting_at(params, model), "params": params}


class _FittedParams(Messenger):
    """Gives a program's parameters their fitted values, under names that no other fit shares."""

    def __init__(self, params: Mapping[str, Tensor], constraints: Mapping[str, Constraint]) -> None:
        super().__init__()
        self.params, self.constraints, self.prefix = params, constraints, unique_prefix()

    def _pyro_param(self, message: Any) -> None:
        name = message["name"]
        if name in self.params:
            message["name"] = self.prefix + name
            value, declared = self.params[name], message["args"][1:2]
            # The program may now run on another device than the one that it was fitted on.
            device = getattr(declared[0], "device", value.device) if declared else value.device
            message["args"] = (message["name"], lambda: value.to(device, copy=True))
            message["kwargs"]["constraint"] = self.constraints[name]
