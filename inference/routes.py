"""Which way a fit goes: the fast search, the caller's own optimiser, or the stock fallback."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pyro import poutine
from pyro.optim import ClippedAdam

from dpyseg.guides import Guide
from dpyseg.inference.bounds.elbo import FastELBO, fallback_reasons, has_fast_bound
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import stock_elbo
from dpyseg.inference.options import Options
from dpyseg.inference.run import TRIAL_STEPS, Run, empty_store, remaining_gain
from dpyseg.inference.search.learned_shares import at_middle_shares
from dpyseg.inference.search.race import Search, Start, started
from dpyseg.inference.search.starts import find_starts, given_start
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.data import Data

STOCK_STEPS = 500


def optimise(
    model: Program, guide: Program, data: Any, structure: Structure, options: Options
) -> tuple[Run, list[Run]]:
    """The winning run, and all the runs that it was chosen from."""
    steps = options.steps or STOCK_STEPS

    def single(guide: Program, store: Any = None) -> tuple[Run, list[Run]]:
        optim, loss = options.optimiser_and_loss(
            FastELBO, stock_elbo(structure), _adam_settings(steps)
        )
        run = Run(model, guide, data, optim, loss, options.tolerance, options.callback)
        run.store, reasons = store or run.store, fallback_reasons(structure, guide)
        stock = "Trace_ELBO" if structure.couplings else "TraceEnum_ELBO"
        run.fallback = options.fallback(stock, reasons)
        run.advance(steps)
        if run.converged and not isinstance(optim, NaturalGradient):
            further = (
                (ClippedAdam(_adam_settings(TRIAL_STEPS)), stock_elbo(structure))
                if reasons
                else None
            )
            with run.scope():
                run.converged = remaining_gain(model, guide, data, further) < 2 + 20 * run.tolerance
        return run, [run]

    if not isinstance(guide, Guide):
        if options.init is not None:
            raise ValueError("init needs one of dpyseg's guides; initialise your own yourself")
        return single(guide)
    init: Any = options.init
    if init is None:
        init = guide.initial or getattr(poutine.unwrap(model), "default_init", "auto")
    starts = _starts(at_middle_shares(guide, data, structure), data, init, options.seed)
    if options.optim or options.loss or not has_fast_bound(guide):
        # A caller's optimiser may hold state, so it gets one start: the middle one.
        return single(started(guide, data, starts[len(starts) // 2], {}, empty_store()))

    simplify = isinstance(init, str) and init == "auto"  # a chosen start keeps the mode it finds
    if fallback_reasons(structure, guide):
        # The nearest model that the fast ELBO knows gives the stock one a good start.
        search = Search(model, data, structure, replace(options, steps=None, callback=None))
        nearest = search.best(guide, starts, simplify)
        return single(nearest.guide, nearest.store)
    search = Search(model, data, structure, options)
    return search.best(guide, starts, simplify), search.runs


def _adam_settings(steps: int) -> Any:
    def settings(name: str) -> dict[str, Any]:
        # The entries of a Cholesky factor are many and small, and noise in them costs the most.
        rate = 0.01 if name.endswith("scale_tril") else 0.1
        return {"lr": rate, "lrd": 0.02 ** (1 / steps), "betas": (0.9, 0.99), "clip_norm": 1e6}

    return settings


def _starts(structure: Structure, data: Data, init: Any, seed: int) -> list[Start]:
    if isinstance(init, Mapping):
        return [init]
    rng = np.random.default_rng(seed)
    if isinstance(init, str):
        return [*find_starts(structure, data, init, rng)]
    return [given_start(structure, [init] if isinstance(init, np.ndarray) else init, rng)]


def site_routes(structure: Structure, guide: Program, options: Options) -> dict[str, str]:
    """How each latent site, added term and parameter of a model is fitted."""
    optim = options.optim or getattr(options.loss, "optim", None)
    names = [name for name, site in structure.sites.items() if not site.observed]
    if fallback_reasons(structure, guide) or not (
        isinstance(optim, NaturalGradient) or not (options.optim or options.loss)
    ):
        return dict.fromkeys([*names, *structure.params], "stock optimiser")
    routes = {
        site.name: "conjugate"
        for site in [*structure.appearances, structure.category_sticks]
        if site
    }
    terms = [*(image.borders for image in structure.images if image.borders), *structure.others]
    routes |= {site.name: "fixed term" for site in terms}
    routes |= dict.fromkeys(structure.global_terms, "gradient")
    for image in structure.images:
        regions = "natural gradient" if image.layers else "conjugate"
        routes |= {site.name: regions for site in (image.sticks, image.layers) if site}
        routes |= {site.name: "summed out" for site in (image.labels, image.categories) if site}
        routes |= dict.fromkeys(image.random_terms, "gradient")
    routes |= dict.fromkeys(structure.unused, "prior")
    routes |= dict.fromkeys(structure.params, "Adam")
    routes |= dict.fromkeys([*structure.hyperparameters, *structure.learned_numbers], "Newton")
    shown = [*names, *(site.name for site in terms), *structure.params]
    return {name: routes[name] for name in shown}
