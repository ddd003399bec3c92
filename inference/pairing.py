"""Choosing a guide for a model, and keeping both at their fitted parameters afterwards."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from pyro import poutine
from pyro.distributions.constraints import Constraint
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoDiscreteParallel, AutoGuide, AutoNormal
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide, HPYGuide, ThesisGuide
from dpyseg.guides.base import BaseGuide, unique_prefix
from dpyseg.inference.label_factors import with_label_factors
from dpyseg.models.isolation import seeded
from dpyseg.models.layers import LayeredModel
from dpyseg.models.tracing.reading import is_declaration, structure_of
from dpyseg.models.tracing.structure import Program, Structure


def pair(model: Program, guide: type[BaseGuide] | Program | None, data: Any) -> tuple[Program, Any]:
    """The model in the form that its guide needs, and that guide."""
    family = guide if isinstance(guide, type) else type(guide)
    if isinstance(model, LayeredModel) and issubclass(family, ThesisGuide):
        model = model if model.explicit_layers else replace(model, explicit_layers=True)
    structure = structure_of(model, data)
    if not is_declaration(model):
        _check_conditions(model, data)
    if guide is None:
        guide = next((g for g in (DPYGuide, ThesisGuide, HPYGuide) if g.suits(structure)), None)

    if isinstance(guide, type) and issubclass(guide, BaseGuide):
        guide = guide(model)
    if isinstance(guide, BaseGuide):
        guide = guide.starting_at(guide.initial, model)
        # Either refuses a model that the guide does not suit.
        guide.adopt(data, structure) if isinstance(guide, Guide) else guide.structure(data)
        unguided = structure.others
    else:
        unguided = list(structure.sites.values())
    discrete = [s.name for s in unguided if not s.observed and s.prior.has_enumerate_support]
    if guide is None or isinstance(guide, type):
        guide = (guide or AutoNormal)(poutine.block(model, hide=discrete) if discrete else model)
    elif isinstance(guide, AutoGuide) and discrete:
        _hide_from(guide, discrete)
    if not isinstance(guide, BaseGuide):
        guide = with_label_factors(guide, structure, data)
    # Discrete sites that the guide leaves out are summed over exactly.
    return (config_enumerate(model) if discrete else model), guide


def reading(model: Program, guide: Program, data: Any) -> Structure:
    """The structure of a paired model. Reading one with added sites takes many runs of it."""
    own = isinstance(guide, Guide) and guide.model is model
    return guide.structure(data) if own else structure_of(model, data)  # type: ignore[attr-defined]


def _hide_from(guide: AutoGuide, discrete: list[str]) -> None:
    """Pyro's automatic guides fail on discrete sites, unless one of them is made for those."""
    parts = [part for part in guide.modules() if isinstance(part, AutoGuide)]
    if not any(isinstance(part, AutoDiscreteParallel) for part in parts):
        for part in parts:
            part._model = (_blocked(part.model, discrete),)


def _blocked(model: Any, names: list[str]) -> Program:
    """A guide wraps its model in an initialiser, which must not see those sites either."""
    wrapper = model.func if isinstance(model, partial) and not model.args else model
    if isinstance(wrapper, partial) and isinstance(wrapper.args[0], InitMessenger):
        return wrapper.args[0](_blocked(wrapper.args[1], names))
    return poutine.block(model, hide=names)


class _Conditions(Messenger):
    """Notes what `poutine.condition` offers to the sites of a model, and what they take."""

    def __init__(self) -> None:
        super().__init__()
        self.offered: dict[str, Any] = {}
        self.sites: dict[str, Any] = {}

    def _pyro_sample(self, message: Any) -> None:
        self.sites[message["name"]], message["stop"] = message["value"], True
        for handler in _PYRO_STACK[_PYRO_STACK.index(self) :]:
            if isinstance(handler, ConditionMessenger) and isinstance(handler.data, Mapping):
                self.offered |= handler.data


def _check_conditions(model: Program, data: Any) -> None:
    with seeded(0), _Conditions() as found:
        model(data)
    for name, value in found.offered.items():
        # A handler may have renamed the site that took the value.
        if name not in found.sites and not any(value is x for x in found.sites.values()):
            near = get_close_matches(name, found.sites, 3, 0.4) or list(found.sites)[:8]
            raise ValueError(f"a condition names {name!r}, which is no site: the model has {near}")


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
