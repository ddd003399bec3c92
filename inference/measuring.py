"""Measuring where a run has ended: its ELBO, and its beliefs about the labels."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides import DPYGuide, Guide
from dpyseg.inference.bounds.elbo import FastELBO, fallback_reasons
from dpyseg.inference.bounds.trials import Trials
from dpyseg.inference.draws import draw, plate_depth
from dpyseg.inference.pairing import reading
from dpyseg.inference.run import Run
from dpyseg.models.base import prefixed
from dpyseg.models.tracing.structure import Program, Site, Structure
from dpyseg.preprocessing.data import Data

FAST_REPEATS = 4
STOCK_REPEATS = 100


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
    kind = _SinglePrecision if structure.images else TraceEnum_ELBO
    return kind(max_plate_nesting=plate_depth(structure), strict_enumeration_warning=False)


@torch.no_grad()
def beliefs(run: Run, structure: Structure) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """A run's responsibilities and category probabilities, at its central hyperparameters."""
    with run.scope():
        centred = run.guide.centred(run.data, structure, run.model)
        trials = Trials(run.model, run.guide, run.data, centred, local=True, stepping=True)
        evaluation = trials.evaluate({})[0]
        return _arrays(evaluation.responsibilities), _category_probs(run, structure)


@torch.no_grad()
def measure(run: Run) -> dict[str, Any]:
    """Estimates of the ELBO, and the `Fit` fields that go with them.

    The draws are fresh, so the luck that made this run the winner does not count.
    """
    with run.scope():
        structure, guide, terms = reading(run.model, run.guide, run.data), run.guide, {}
        if fallback_reasons(structure, guide):
            loss = stock_elbo(structure)
            elbos = [-loss.loss(run.model, guide, run.data) for _ in range(STOCK_REPEATS)]
            responsibilities = _label_frequencies(run, structure)
        else:
            # Under `ThesisGuide`, only costs on pairs of labels take draws.
            drawn = isinstance(guide, DPYGuide) or any(
                i.layers and i.cuts for i in structure.images
            )
            random = drawn or structure.gradient_sites or structure.hyperparameters
            fast, repeats = FastELBO(structure=structure), FAST_REPEATS if random else 1
            found = [fast.evaluate(run.model, guide, run.data) for _ in range(repeats)]
            elbos = [evaluation.elbo.item() for evaluation in found]
            terms = {name: fmean(float(e.terms[name]) for e in found) for name in found[0].terms}
            by_image = zip(*(evaluation.responsibilities for evaluation in found), strict=True)
            responsibilities = [torch.stack(probs).mean(0) for probs in by_image]
        measured = {"elbos": elbos, "terms": terms, "responsibilities": _arrays(responsibilities)}
        return measured | {"category_probs": _category_probs(run, structure)}


def _arrays(tensors: Iterable[Tensor]) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]


def belief_shapes(structure: Structure, guide: Program, data: Any) -> list[list[tuple[int, int]]]:
    """The shapes of a fit's responsibilities, and those of its category probabilities."""
    groups = _label_sites(structure, data), _category_sites(structure, guide)
    return [[(site.value.numel(), _choices(site)) for site in sites] for sites in groups]


def _choices(site: Site) -> int:
    return len(site.prior.enumerate_support(expand=False))


def _category_sites(structure: Structure, guide: Program) -> list[Site]:
    sites = [image.categories for image in structure.images if isinstance(guide, Guide)]
    return [site for site in sites if site]


def _label_sites(structure: Structure, data: Any) -> list[Site]:
    """A foreign model has labels if it calls them what the collection's models do."""
    if not isinstance(data, Data):
        return []
    names = [image.labels.name for image in structure.images]
    names = names or [prefix + "labels" for prefix, _ in prefixed(data)]
    sites = [structure.sites[name] for name in names if name in structure.sites]
    known = len(sites) == len(names) and all(site.prior.has_enumerate_support for site in sites)
    return sites if known else []


def _category_probs(run: Run, structure: Structure) -> list[np.ndarray]:
    sites = _category_sites(structure, run.guide)
    return _arrays(run.guide.category_log_probs(site).exp() for site in sites)


def _label_frequencies(run: Run, structure: Structure) -> list[Tensor]:
    """Each image's responsibilities, from draws."""
    sites = _label_sites(structure, run.data)
    draws = [draw(run.model, run.guide, run.data, structure) for _ in range(32 if sites else 0)]
    labels = [torch.stack([values[s.name].flatten().long() for values in draws]) for s in sites]
    pairs = zip(labels, sites, strict=True)
    return [F.one_hot(own, _choices(site)).float().mean(0) for own, site in pairs]
