"""Fitting a segmentation model, or any Pyro program, from the declaration to its record."""

from dataclasses import replace
from typing import Any

import numpy as np

from dpyseg.guides.segmentation import Guide
from dpyseg.inference.measuring import measure
from dpyseg.inference.options import Options
from dpyseg.inference.pairing import pair, reading
from dpyseg.inference.record import Fit
from dpyseg.inference.routes import optimise
from dpyseg.inference.run import Run
from dpyseg.inference.search.known_labels import only_labels, potentials_of
from dpyseg.inference.search.starts import Labelling
from dpyseg.models.base import prefixed
from dpyseg.models.dpy import SingleImageModel
from dpyseg.models.tracing.reading import is_declaration
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.data import Data


def solve[FitT: Fit](record: type[FitT], model: Program, data: Any, options: Options) -> FitT:
    """Pair the model with a guide, optimise, and record the result in the given class."""
    paired, guide = pair(model, options.guide, data)
    structure = reading(paired, guide, data)
    if _separable(paired, guide, structure, options):
        return _joined([record.solve(model, Data([scene]), options) for scene in data], guide, data)
    return recorded(record, *optimise(paired, guide, data, structure, options), options)


def recorded[FitT: Fit](record: type[FitT], winner: Run, runs: list[Run], options: Options) -> FitT:
    """Measure the winner of some runs, and note whether it used up its regions or categories."""
    fit = record._of_runs(winner, runs, options, **measure(winner))
    with winner.scope():
        images = reading(winner.model, winner.guide, winner.data).images
    found = Labelling.likeliest(fit.responsibilities, fit.category_probs)
    for image, labels in zip(images, found.labels, strict=False):
        if options.shared_layers and image.borders:
            continue
        named = len(set(only_labels(potentials_of(image)).tolist()) - {-1})
        if len(np.unique(labels)) == image.size > max(named, 1):  # known labels must be in use
            kind = "layers" if image.layers else "regions"
            fit.notes.append(f"ran out of {kind}: all {image.size} are in use, so raise truncation")
            break
    if found.categories:
        used = [own[labels] for own, labels in zip(found.categories, found.labels, strict=True)]
        if len(np.unique(np.concatenate(used))) == (size := fit.category_probs[0].shape[1]) > 1:
            advice = "so raise category_truncation"
            fit.notes.append(f"ran out of categories: all {size} are in use, {advice}")
    return fit


def _separable(model: Program, guide: Program, structure: Structure, options: Options) -> bool:
    """Whether the images share nothing, so that each can keep its own best start."""
    return (
        len(structure.images) > 1
        and isinstance(model, SingleImageModel)
        and is_declaration(model)
        and not (structure.params or structure.hyperparameters or structure.gradient_sites)
        and all(term.image is None for term in model.label_terms)
        and isinstance(guide, Guide)
        and not (guide.initial or options.optim or options.loss)
        and isinstance(options.init, str | None)
    )


def _joined[FitT: Fit](parts: list[FitT], guide: Guide, data: Data) -> FitT:
    """The fits of single images, as one fit of them all."""
    named = [(prefix, part) for (prefix, _), part in zip(prefixed(data), parts, strict=True)]
    params = {prefix + name: value for prefix, part in named for name, value in part.params.items()}
    steps = range(max(len(part.history) for part in parts))
    elbo = sum(part.elbo for part in parts)
    terms = [name for part in parts for name in part.terms]  # an image may have no borders
    return replace(
        parts[0],
        elbo=elbo,
        elbo_error=sum(part.elbo_error**2 for part in parts) ** 0.5,
        terms={name: sum(part.terms.get(name, 0.0) for part in parts) for name in terms},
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
