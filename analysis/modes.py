"""The other modes that a fit's starts lead to."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.analysis.predictive import fitted_structure
from dpyseg.guides import Guide
from dpyseg.inference.bounds.elbo import FastELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import beliefs
from dpyseg.inference.record import Fit
from dpyseg.inference.run import Callback, Run
from dpyseg.models.isolation import isolated

SAME_MODE = 0.9  # the adjusted Rand index from which two fits count as one segmentation
PLAUSIBLE = 3.0  # nats, or odds of 20 to 1
REMAINING = 3.0  # what a run may yet gain, in units of what its last two steps gained


def agreement(first: Fit, second: Fit) -> float:
    """The least adjusted Rand index of any image's regions, or of its categories."""
    mine, theirs = ([*fit.responsibilities, *fit.class_probs()] for fit in (first, second))
    return min(adjusted_rand(a.argmax(1), b.argmax(1)) for a, b in zip(mine, theirs, strict=True))


def other_modes[FitT: Fit](fit: FitT) -> list[FitT]:
    """The starts that end in segmentations of their own, each run to convergence, the best first.

    A start that already had the fit's segmentation when it was dropped is not run on, and one
    that cannot catch up is given up.
    """
    if not (fit.other_starts and isinstance(fit.guide, Guide)):
        return []
    resumed = []
    for params, history in fit.other_starts:
        if agreement(fit, _believing(fit, params)) < SAME_MODE:
            with suppress(_Hopeless):
                resumed.append(fit._resumed(params, history, _chasing(fit)))
    modes = [fit]
    for each in sorted(resumed, key=lambda each: -each.elbo):
        if all(agreement(each, known) < SAME_MODE for known in modes):
            modes.append(each)
    return modes[1:]


def search_noise(fit: Fit) -> float:
    """The nats by which two runs can end apart in the same mode."""
    return 5 + 0.03 * fit.data.size


def margin(first: Fit, second: Fit) -> float:
    """The difference in ELBO within which neither of two fits rules the other out."""
    return PLAUSIBLE + 2 * math.hypot(first.elbo_error, second.elbo_error)


def alternatives[FitT: Fit](fit: FitT, modes: Sequence[FitT]) -> list[FitT]:
    """The modes that deserve about the fit's own weight, which is what ArviZ gives each chain."""
    return [each for each in modes if abs(each.elbo - fit.elbo) <= margin(fit, each)]


class _Hopeless(Exception):
    """A run is gaining too slowly to reach the fit's ELBO."""


def _chasing(fit: Fit) -> Callback:
    elbos: list[float] = []

    def watch(step: int, elbo: float) -> None:
        elbos.append(elbo)
        # Steps that count from 0 again are those of a later move, which may be undone.
        if len(elbos) == step + 1 > 2:
            reach = max(elbos) + REMAINING * max(elbo - elbos[-3], 0) + search_noise(fit)
            if reach < fit.elbo:
                raise _Hopeless

    return watch


def _believing(fit: Fit, params: dict[str, torch.Tensor]) -> Fit:
    """The fit, with the beliefs about labels and categories that other parameters give."""
    assert isinstance(fit.guide, Guide)
    guide, structure = fit.guide.starting_at(params), fitted_structure(fit)
    with isolated(fit.options.seed):
        run = Run(fit.model, guide, fit.data, NaturalGradient(), FastELBO(), tolerance=0)
        regions, categories = beliefs(run, structure)
    return replace(fit, responsibilities=regions, category_probs=categories)
