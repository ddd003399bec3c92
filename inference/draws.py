"""Draws from a fitted posterior."""

from typing import Any

import torch
from pyro import poutine
from pyro.infer import infer_discrete
from torch import Tensor

from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.data import Data


def plate_depth(structure: Structure) -> int:
    """Pyro's `max_plate_nesting`."""
    dims = [frame.dim or 0 for site in structure.sites.values() for frame in site.plates]
    return -min(dims, default=0)


@torch.no_grad()
def draw(model: Program, guide: Program, data: Data, structure: Structure) -> dict[str, Tensor]:
    """One value for each of the model's sites. Those that the guide sums out are drawn exactly."""
    trace: Any = poutine.trace(guide).get_trace(data)
    if any(not site.observed and name not in trace for name, site in structure.sites.items()):
        replayed = poutine.replay(model, trace=trace)
        complete = infer_discrete(replayed, first_available_dim=-1 - plate_depth(structure))
        trace = poutine.trace(complete).get_trace(data)
    return {
        name: site.value if site.observed else trace.nodes[name]["value"]
        for name, site in structure.sites.items()
    }
