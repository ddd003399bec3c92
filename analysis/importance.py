"""Whether draws from a guide could be reweighted to stand for the true posterior."""

import math

import torch
from pyro import poutine
from pyro.ops.stats import fit_generalized_pareto
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from dpyseg.inference.record import Fit
from dpyseg.models.isolation import isolated


def log_importance_weights(fit: Fit, count: int, seed: int) -> Tensor | None:
    """ln p(draw, data) - ln q(draw). None if the guide leaves some sites to be summed out."""
    weights = []
    with isolated(seed), torch.no_grad():
        for _ in range(count):
            guide = poutine.trace(fit.guide).get_trace(fit.data)
            model = poutine.trace(poutine.replay(fit.model, trace=guide)).get_trace(fit.data)
            if not set(prune_subsample_sites(model).stochastic_nodes) <= set(guide.nodes):
                return None
            weights.append(float(model.log_prob_sum()) - float(guide.log_prob_sum()))
    return torch.tensor(weights, dtype=torch.float64)


def pareto_k(log_weights: Tensor) -> float:
    """The shape of the weights' upper tail, as in Pareto-smoothed importance sampling.

    Above 0.7, reweighting cannot be trusted. Equal weights, which are ideal, give minus infinity.
    """
    ranked = (log_weights - log_weights.max()).sort().values
    if ranked[0] > -1e-2:
        return -math.inf
    size = math.ceil(min(len(ranked) / 5, 3 * math.sqrt(len(ranked))))
    tail = ranked[-size:].clamp(min=-600).exp() - ranked[-size - 1].clamp(min=-600).exp()
    shape = fit_generalized_pareto(tail)[0]
    return math.inf if math.isnan(shape) else float(shape)
