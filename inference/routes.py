"""Which way a fit goes: the fast search, the caller's own optimiser, or the stock fallback."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pyro import poutine
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.inference.bounds.elbo import FastELBO, fallback_reasons, has_fast_bound
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import stock_elbo
from dpyseg.inference.options import Options
from dpyseg.inference.run import Run, remaining_gain
from dpyseg.inference.search.initial_params import initial_params
from dpyseg.inference.search.race import Search
from dpyseg.inference.search.starts import find_starts, given_start
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.data import Data

STOCK_STEPS = 500


def optimise(
    model: Program, guide: Program, data: Any, structure: Structure, options: Options
) -> tuple[Run, list[Run]]:
    """The winning run, and all the runs that it was chosen from."""
    steps = options.steps or STOCK_STEPS

    def adam_settings(name: str) -> dict[str, Any]:
        # The entries of a Cholesky factor are many and small, and noise in them costs the most.
        rate = 0.01 if name.endswith("scale_tril") else 0.1
        return {"lr": rate, "lrd": 0.02 ** (1 / steps), "betas": (0.9, 0.99), "clip_norm": 1e6}

    def single(guide: Program, store: Any = None) -> tuple[Run, list[Run]]:
        optim, loss = options.optimiser_and_loss(FastELBO, stock_elbo(structure), adam_settings)
        run = Run(model, guide, data, optim, loss, options.tolerance, options.callback)
        run.store, reasons = store or run.store, fallback_reasons(structure, guide)
        stock = "Trace_ELBO" if structure.couplings else "TraceEnum_ELBO"
        run.fallback = options.fallback(stock, reasons)
        run.advance(steps)
        if run.converged and not (reasons or isinstance(optim, NaturalGradient)):
            with run.scope():
                run.converged = remaining_gain(model, guide, data) < 2 + 20 * run.tolerance
        return run, [run]

    if not isinstance(guide, Guide):
        if options.init is not None:
            raise ValueError("init needs one of dpyseg's guides; initialise your own yourself")
        return single(guide)
    init: Any = options.init
    if init is None:
        init = guide.initial or getattr(poutine.unwrap(model), "default_init", "auto")
    starts = [*map(guide.starting_at, _initial_params(structure, data, init, options.seed))]
    labels_given = any(image.labels.observed for image in structure.images)
    if options.optim or options.loss or labels_given or not has_fast_bound(guide):
        # A caller's optimiser may hold state, so it gets one start: the middle one.
        return single(starts[len(starts) // 2])

    simplify = isinstance(init, str) and init == "auto"  # a chosen start keeps the mode it finds
    if structure.fallback_reasons:
        # The nearest model that the fast ELBO knows gives the stock one a good start.
        nearest = Search(model, data, replace(options, steps=None, callback=None)).best(
            starts, simplify
        )
        return single(nearest.guide, nearest.store)
    search = Search(model, data, options)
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
