"""Completing a guide that leaves the labels to be summed out, which observed borders rule out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Categorical
from pyro.poutine.indep_messenger import IndepMessenger
from torch import Tensor
from torch.nn import functional as F

from dpyseg.inference.search.starts import find_labellings
from dpyseg.models.borders import BorderConditional
from dpyseg.models.tracing.structure import Program, Site, Structure
from dpyseg.preprocessing.data import Data

LEAD = 8.0  # nats by which each superpixel favours its first label


def with_label_factors(guide: Program, structure: Structure, data: Data) -> Program:
    """The guide, with an independent categorical for each label on a border that it leaves out."""
    sites = structure.sites.values()
    tied = {id(s.prior.labels) for s in sites if isinstance(s.prior, BorderConditional)}
    starts = {
        site: partial(_first_logits, site, structure, data)
        for site in sites
        if id(site.value) in tied and not site.observed
    }
    # `poutine.unwrap` finds the guide in this form, so that a fit still names it.
    return partial(_completed, starts, guide) if starts else guide


def _completed(starts: Mapping[Site, Callable[[], Tensor]], guide: Program, data: Data) -> Any:
    with poutine.trace() as own:
        result = guide(data)
    for site, start in starts.items():
        if site.name not in own.trace:
            factor = Categorical(logits=pyro.param(f"{site.name}.logits", start))
            # A second `pyro.plate` of this name would clash with any that the guide has.
            frame = site.plates[0]
            with IndepMessenger(frame.name, frame.size, frame.dim):
                pyro.sample(site.name, factor, infer={"enumerate": "parallel"})
    return result


def _first_logits(site: Site, structure: Structure, data: Data) -> Tensor:
    """Neighbours pull so hard on one another that, from a flat start, one label would take all."""
    for image, scene in zip(structure.images, data, strict=False):
        if image.labels is site:
            labels = find_labellings(image, scene.graph, "auto", np.random.default_rng(0))[-1]
            return LEAD * F.one_hot(torch.from_numpy(labels).long(), image.size).to(scene.device)
    return torch.randn(len(site.value), site.prior.size, device=site.value.device)
