"""Fitting a model to data, and the record of that fit."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
from torch import Tensor

from dpyseg.guides import Guide, RLDAGuide
from dpyseg.inference.elbo import objections
from dpyseg.inference.options import Options
from dpyseg.inference.pairing import at_params, pair
from dpyseg.inference.routes import optimise
from dpyseg.inference.run import Run
from dpyseg.inference.summary import Summary, summarise
from dpyseg.inference.topic_solution import optimise_topics, summarise_topics
from dpyseg.models.base import prefixed
from dpyseg.models.dpy import DPY
from dpyseg.models.randomness import seeded
from dpyseg.models.reading import is_declaration, structure_of
from dpyseg.models.rlda import RLDA
from dpyseg.models.structure import Program, Structure
from dpyseg.preprocessing.corpus import Corpus, check_corpus
from dpyseg.preprocessing.data import Data


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Summary):
    model: Program  #: with any learned hyperparameters at their fitted values
    guide: Program  #: at its fitted parameters
    data: Any  #: `Data`, or a `Corpus`
    params: dict[str, Tensor]
    history: list[float]  #: the ELBO before each step of the winning start
    start_elbos: list[float]  #: where each start stood when it ended or was dropped
    #: The parameters and history of every start but the winner, as far as each was run.
    other_starts: list[tuple[dict[str, Tensor], list[float]]]
    converged: bool
    notes: list[str]  #: what the user should know: a fallback, no convergence, too few layers
    seconds: float
    #: What was asked for, so that the fit can be repeated with other seeds or data.
    declared: Program
    options: Options


def solve(model: Program, data: Data | Corpus, options: Options) -> Solution:
    if isinstance(model, RLDA):
        check_corpus(data)
    if not isinstance(data, Data | Corpus):
        raise TypeError(
            f"data must be what dpyseg.preprocess returns, or a Corpus, not {type(data).__name__}"
        )
    started, repeatable = time.perf_counter(), options.for_repeat()
    with seeded(options.seed), pyro.get_param_store().scope():
        paired, guide = pair(model, options.guide, data)
        if isinstance(guide, RLDAGuide):
            assert isinstance(data, Corpus)
            own, reasons = optimise_topics(paired, guide, data, options)
            notes = _run_notes(own, reasons, "ELBO")
            return _recorded(own, [own], summarise_topics(own), notes, model, repeatable, started)
        structure = structure_of(paired, data)
        if _separable(paired, guide, structure, options):
            assert isinstance(guide, Guide) and isinstance(data, Data)
            solution = _joined(
                [solve(model, Data([scene]), options) for scene in data], guide, data
            )
            return replace(solution, seconds=time.perf_counter() - started)
        run, runs = optimise(paired, guide, data, structure, options)
        return solution_of(run, runs, model, repeatable, started)


def solution_of(
    run: Run, runs: list[Run], declared: Program, options: Options, started: float
) -> Solution:
    """Measure the winner of some runs, and carry its parameters out of its store."""
    summary = summarise(run)
    with run.scope():
        structure = structure_of(run.model, run.data)
    reasons = objections(structure, run.guide) if options.loss is None else []
    notes = _run_notes(run, reasons, "Trace_ELBO" if structure.couplings else "TraceEnum_ELBO")
    notes += _truncation_notes(summary, structure)
    return _recorded(run, runs, summary, notes, declared, options, started)


def _recorded(
    run: Run,
    runs: list[Run],
    summary: Summary,
    notes: list[str],
    declared: Program,
    options: Options,
    started: float,
) -> Solution:
    return Solution(
        **vars(summary),
        **_fitted(run),
        data=run.data,
        history=run.history,
        start_elbos=[each.level for each in runs],
        other_starts=[(_fitted(each)["params"], each.history) for each in runs if each is not run],
        converged=run.converged,
        notes=notes,
        seconds=time.perf_counter() - started,
        declared=declared,
        options=options,
    )


def _fitted(run: Run) -> dict[str, Any]:
    with run.scope():
        stored = {name: value.detach().clone() for name, value in pyro.get_param_store().items()}
    return at_params(run.model, run.guide, stored, run.store["constraints"])


def restarts(solution: Solution) -> list[Solution]:
    """The fit itself, then each of its other starts, run on until it converges."""
    options = replace(solution.options.for_repeat(), guide=solution.guide)
    others = [
        (solve(solution.model, solution.data, replace(options, init=params)), h)
        for params, h in solution.other_starts
    ]
    return [
        solution,
        *(replace(other, history=history + other.history) for other, history in others),
    ]


def _run_notes(run: Run, reasons: list[str], loss: str) -> list[str]:
    notes = [f"fitted with the stock {loss}, which is slower, because {r}" for r in reasons[:1]]
    if not run.converged:
        notes.append(f"did not converge in {len(run.history)} steps: raise steps")
    return notes


def _truncation_notes(summary: Summary, structure: Structure) -> list[str]:
    notes = []
    found = summary.likeliest()
    for image, labels in zip(structure.images, found.labels, strict=False):
        if len(np.unique(labels)) == image.size > 1:
            regions = "layers" if image.layers else "regions"
            notes.append(f"ran out of {regions}: all {image.size} are in use, so raise truncation")
            break
    if found.categories:
        size = summary.category_probs[0].shape[1]
        used = np.concatenate(
            [own[labels] for own, labels in zip(found.categories, found.labels, strict=True)]
        )
        if len(np.unique(used)) == size > 1:
            notes.append(
                f"ran out of categories: all {size} are in use, so raise category_truncation"
            )
    return notes


def _separable(model: Program, guide: Program, structure: Structure, options: Options) -> bool:
    """Whether the images share nothing, so that each can keep its own best start."""
    return (
        len(structure.images) > 1
        and isinstance(model, DPY)
        and is_declaration(model)
        and not structure.learned
        and isinstance(guide, Guide)
        and not guide.initial
        and options.optim is None
        and options.loss is None
        and isinstance(options.init, str | None)
    )


def _joined(parts: list[Solution], guide: Guide, data: Data) -> Solution:
    """The fits of single images, as one fit of them all."""
    named = [(prefix, part) for (prefix, _), part in zip(prefixed(data), parts, strict=True)]
    params = {prefix + name: value for prefix, part in named for name, value in part.params.items()}
    steps = range(max(len(part.history) for part in parts))
    elbo = sum(part.elbo for part in parts)
    return replace(
        parts[0],
        elbo=elbo,
        elbo_error=sum(part.elbo_error**2 for part in parts) ** 0.5,
        terms={name: sum(part.terms[name] for part in parts) for name in parts[0].terms},
        responsibilities=[part.responsibilities[0] for part in parts],
        model=guide.model,
        guide=guide.starting_at(params),
        data=data,
        params=params,
        history=[sum(p.history[min(step, len(p.history) - 1)] for p in parts) for step in steps],
        start_elbos=[elbo],
        other_starts=[],
        converged=all(part.converged for part in parts),
        notes=[f"{prefix[:-1]}: {note}" for prefix, part in named for note in part.notes],
    )
