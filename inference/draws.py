"""Draws from a fitted posterior."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from torch import Tensor

from dpyseg.guides import DPYGuide, HPYGuide, ThesisGuide
from dpyseg.models.tracing.structure import Program, Site, Structure, trace_sites
from dpyseg.preprocessing.data import Data

#: The value of each latent site in each of some draws, along a first axis.
Latents = dict[str, Tensor]

BATCH_ENTRIES = 2**18  # draws times superpixels times regions; larger batches fall out of the cache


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


@torch.no_grad()
def sample_latents(
    model: Program, guide: Program, data: Data, structure: Structure, count: int
) -> Latents:
    """Draws from the guide: in batches where that is known to be safe, and otherwise singly."""
    shapes = {n: site.value.shape for n, site in structure.sites.items() if not site.observed}
    if _broadcasts(model, structure) and type(guide) in (DPYGuide, HPYGuide, ThesisGuide):
        batches = []
        for size in _batch_sizes(structure, count):
            nodes: Any = poutine.trace(_plated(guide, structure, size)).get_trace(data).nodes
            batches.append({n: nodes[n]["value"].reshape(size, *x) for n, x in shapes.items()})
        return {name: torch.cat([batch[name] for batch in batches]) for name in shapes}
    draws = [draw(model, guide, data, structure) for _ in range(count)]
    return {name: torch.stack([values[name] for values in draws]) for name in shapes}


def run_model(
    model: Program,
    data: Data,
    structure: Structure,
    given: Mapping[str, Tensor],
    count: int,
    *,
    batched: bool = True,
) -> Iterator[tuple[int, dict[str, Site]]]:
    """The model's sites at `count` draws of the given ones. All others come from the prior.

    Each run yields its number of draws too. Reshape its tensors to have that as their first axis.
    """
    batched, start = batched and _broadcasts(model, structure), 0
    for size in _batch_sizes(structure, count) if batched else [1] * count:
        values = {}
        for name, x in given.items():
            own = x.ndim - 1 - structure.sites[name].prior.event_dim
            shape = size, *[1] * (plate_depth(structure) - own), *x.shape[1:]
            values[name] = x[start : start + size].reshape(shape) if batched else x[start]
        program = poutine.condition(model, values)
        with torch.no_grad():
            run = _plated(program, structure, size) if batched else program
            sites = trace_sites(run, data, int(torch.randint(2**62, ())))[0]
        yield size, sites
        start += size


def _broadcasts(model: Program, structure: Structure) -> bool:
    """Whether every site is dpyseg's own. A user's code need not allow for an axis of draws."""
    own = type(model).__module__.startswith("dpyseg.models.") and bool(structure.images)
    return own and all(site.observed for site in structure.others)


def _batch_sizes(structure: Structure, count: int) -> list[int]:
    entries = max(image.size * len(image.labels.value) for image in structure.images)
    batches = min(count, -(-count * entries // BATCH_ENTRIES))
    return [(count + n) // batches for n in range(batches)]


def _plated(program: Program, structure: Structure, size: int) -> Program:
    def batch(data: Data) -> None:
        with pyro.plate("dpyseg:draws", size, dim=-1 - plate_depth(structure)):
            program(data)

    return batch
