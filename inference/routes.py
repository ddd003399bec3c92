"""Which way a fit goes: the fast search, the caller's own optimiser, or the stock fallback."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pyro import poutine
from pyro.optim import ClippedAdam, PyroOptim
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.inference.elbo import FastELBO, has_fast_bound, objections
from dpyseg.inference.initial import initial_params
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.options import Options
from dpyseg.inference.run import Run, gain_left
from dpyseg.inference.search import Search
from dpyseg.inference.starts import find_starts, given_start
from dpyseg.inference.summary import stock_elbo
from dpyseg.models.structure import Program, Structure
from dpyseg.preprocessing.data import Data

FAST_STEPS = 300
STOCK_STEPS = 500


def optimise(
    model: Program, guide: Program, data: Any, structure: Structure, options: Options
) -> tuple[Run, list[Run]]:
    """The winning run, and all the runs that it was chosen from."""

    def single(guide: Program, store: Any = None) -> tuple[Run, list[Run]]:
        optim, loss = _optimiser_and_loss(structure, options)
        run = Run(model, guide, data, optim, loss, options.tolerance, options.callback)
        run.store = store or run.store
        run.advance(options.steps or STOCK_STEPS)
        if run.converged and not (
            objections(structure, guide) or isinstance(optim, NaturalGradient)
        ):
            with run.scope():
                run.converged = gain_left(model, guide, data) < 2 + 20 * run.tolerance
        return run, [run]

    if not isinstance(guide, Guide):
        if options.init is not None:
            raise ValueError("init needs one of dpyseg's guides; initialise your own yourself")
        return single(guide)
    init: Any = options.init
    if init is None:
        init = guide.initial or getattr(poutine.unwrap(model), "default_init", "auto")
    starts = [
        guide.starting_at(params) for params in _initial_params(structure, data, init, options.seed)
    ]
    labels_given = any(image.labels.observed for image in structure.images)
    if (
        options.optim is not None
        or options.loss is not None
        or labels_given
        or not has_fast_bound(guide)
    ):
        # A caller's optimiser may hold state, so it gets one start: the middle one.
        return single(starts[len(starts) // 2])

    simplify = isinstance(init, str) and init == "auto"  # a chosen start keeps the mode it finds
    if structure.objections:
        # The nearest model that the fast ELBO knows gives the stock one a good start.
        nearest = Search(model, data, FAST_STEPS, options.tolerance).best(starts, simplify)
        return single(nearest.guide, nearest.store)
    search = Search(model, data, options.steps or FAST_STEPS, options.tolerance, options.callback)
    return search.best(starts, simplify), search.runs


def _initial_params(
    structure: Structure, data: Data, init: Any, seed: int
) -> list[Mapping[str, Tensor]]:
    if isinstance(init, Mapping):
        return [init]
    rng = np.random.default_rng(seed)
    if isinstance(init, str):
        starts = find_starts(structure, data, init, rng)
    else:
        starts = [given_start(structure, [init] if isinstance(init, np.ndarray) else init, rng)]
    return [initial_params(structure, start) for start in starts]


def _optimiser_and_loss(structure: Structure, options: Options) -> tuple[PyroOptim, Any]:
    """The caller's, with a fitting partner for whichever is missing."""
    optim, loss = options.optim, options.loss
    if loss is None:
        loss = FastELBO(optim) if isinstance(optim, NaturalGradient) else stock_elbo(structure)
    if optim is None and isinstance(loss, FastELBO):
        optim = loss.optim
    decay = 0.02 ** (1 / (options.steps or STOCK_STEPS))

    def adam_settings(name: str) -> dict[str, Any]:
        # The entries of a Cholesky factor are many and small, and noise in them costs the most.
        rate = 0.01 if name.endswith("scale_tril") else 0.1
        return {"lr": rate, "lrd": decay, "betas": (0.9, 0.99), "clip_norm": 1e6}

    return optim or ClippedAdam(adam_settings), loss  # type: ignore[arg-type]
