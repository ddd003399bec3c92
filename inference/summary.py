"""Measuring where a run has ended: its ELBO, and its beliefs about the labels."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from torch.nn import functional as F

from dpyseg.guides import DPYGuide, Guide
from dpyseg.inference.draws import draw, plate_depth
from dpyseg.inference.elbo import FastELBO, objections
from dpyseg.inference.run import Run
from dpyseg.inference.starts import Start
from dpyseg.models.base import prefixed
from dpyseg.models.reading import structure_of
from dpyseg.models.structure import Structure
from dpyseg.preprocessing.data import Data

FAST_REPEATS = 4
STOCK_REPEATS = 100


@dataclass(frozen=True, eq=False)
class Summary:
    elbo: float  #: complete, in nats; higher is better
    elbo_error: float  #: its Monte Carlo standard error
    #: The parts that sum to the ELBO. Empty where a stock ELBO measured it.
    terms: dict[str, float]
    #: For each image, (N, T): the probability that a superpixel lies in a region.
    responsibilities: list[np.ndarray]
    #: For each image, (T, K): the probability of each region's category, if there are any.
    category_probs: list[np.ndarray]

    def likeliest(self) -> Start:
        labels = [probs.argmax(1) for probs in self.responsibilities]
        return Start(labels, [probs.argmax(1) for probs in self.category_probs] or None)

    def class_probs(self) -> list[np.ndarray]:
        """For each image, (N, K): the probability of each category or, without any, region."""
        if not self.category_probs:
            return self.responsibilities
        return [r @ d for r, d in zip(self.responsibilities, self.category_probs, strict=True)]


class _SinglePrecision(TraceEnum_ELBO):
    """Pyro cannot weigh a user's float64 site by the float32 probabilities of enumerated labels."""

    def _get_trace(self, *arguments: Any) -> Any:
        traces = super()._get_trace(*arguments)
        for trace in traces:
            for packed in (site["packed"] for site in trace.nodes.values() if "packed" in site):
                if packed["log_prob"].dtype != torch.float32:
                    dims = packed["log_prob"]._pyro_dims
                    packed["log_prob"] = packed["log_prob"].float()
                    packed["log_prob"]._pyro_dims = dims
        return traces


def stock_elbo(structure: Structure) -> Trace_ELBO | TraceEnum_ELBO:
    if structure.couplings:
        return Trace_ELBO(max_plate_nesting=plate_depth(structure))
    return (_SinglePrecision if structure.images else TraceEnum_ELBO)(
        max_plate_nesting=plate_depth(structure), strict_enumeration_warning=False
    )


@torch.no_grad()
def summarise(run: Run, rough: bool = False) -> Summary:
    """Measure with fresh draws, so that the luck which picked this run does not count.

    A `rough` summary is one pass of the fast ELBO, whether or not that applies: enough for labels.
    """
    with run.scope():
        structure, guide = structure_of(run.model, run.data), run.guide
        if isinstance(guide, Guide) and (rough or not objections(structure, guide)):
            # The other guides' bounds are exact.
            repeats = FAST_REPEATS if isinstance(guide, DPYGuide) and not rough else 1
            found = [FastELBO(approximate=True).evaluate(structure, guide) for _ in range(repeats)]
            elbos = [evaluation.elbo.item() for evaluation in found]
            terms = {name: fmean(float(e.terms[name]) for e in found) for name in found[0].terms}
            by_image = zip(*(evaluation.responsibilities for evaluation in found), strict=True)
            responsibilities = [torch.stack(probs).mean(0) for probs in by_image]
        else:
            loss = stock_elbo(structure)
            elbos, terms = (
                [-loss.loss(run.model, guide, run.data) for _ in range(STOCK_REPEATS)],
                {},
            )
            responsibilities = _label_frequencies(run, structure)
        categories = [
            guide.category_log_probs(image.categories).exp()
            for image in structure.images
            if image.categories and isinstance(guide, Guide)
        ]
    error = stdev(elbos) / math.sqrt(len(elbos)) if len(elbos) > 1 else 0.0
    arrays = ([probs.cpu().numpy() for probs in group] for group in (responsibilities, categories))
    return Summary(fmean(elbos), error, terms, *arrays)


def _label_frequencies(run: Run, structure: Structure) -> list[torch.Tensor]:
    """From draws. A foreign model has labels if it calls them what the collection's models do."""
    if not isinstance(run.data, Data):
        return []
    names = [image.labels.name for image in structure.images]
    names = names or [prefix + "labels" for prefix, _ in prefixed(run.data)]
    if not all(
        name in structure.sites and structure.sites[name].prior.has_enumerate_support
        for name in names
    ):
        return []
    sizes = [len(structure.sites[name].prior.enumerate_support(expand=False)) for name in names]
    draws = [draw(run.model, run.guide, run.data, structure) for _ in range(32)]
    return [
        F.one_hot(torch.stack([values[name].flatten().long() for values in draws]), size)
        .float()
        .mean(0)
        for name, size in zip(names, sizes, strict=True)
    ]
