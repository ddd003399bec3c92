"""The posterior of `ObjectLayer`: its ELBO in closed form, and SVI by coordinate ascent on that."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from pyro import poutine
from pyro.distributions import constraints
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.base import expected_log
from dpyseg.guides.selection import ObjectGuide
from dpyseg.inference.bounds.closed_form import ClosedFormELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.bounds.terms import Assignment, dirichlet_kl, total
from dpyseg.inference.run import Run
from dpyseg.models.isolation import isolated
from dpyseg.models.selection import Clicks, ObjectLayer

#: The settings are learned for this many. Further steps still raise the ELBO a little, by moving
#: whole borders away from the layer, whose own correlations the guide leaves out.
STEPS = 6
CANDIDATES = 96  # for the next click


@dataclass(frozen=True, eq=False)
class ObjectTerms:
    """What `ObjectLayer` declares, as read from its trace."""

    prior: Tensor  #: (N,) log odds
    counts: dict[str, Tensor]  #: (N, V)
    weights: dict[str, Any]
    pseudo_counts: dict[str, Tensor]  #: (2, V)
    ends: Tensor  #: (2, E)
    costs: Tensor  #: (E,)
    clicks: Tensor | float  #: the log density of the clicks

    @classmethod
    def of(cls, model: Any, clicks: Clicks) -> Self:
        with poutine.block():
            nodes: Any = poutine.trace(model).get_trace(clicks).nodes
        sites = {n: x for n, x in nodes.items() if x["type"] == "sample"}
        sites = {n: x for n, x in sites.items() if not poutine.util.site_is_subsample(x)}
        seen, cuts = sites.pop("clicks", None), sites.pop("cuts")["fn"]
        words = {name: sites.pop(name) for name in clicks.canvas.scene.counts}
        terms = cls(
            sites.pop("inside")["fn"].logits,
            {name: site["value"] for name, site in words.items()},
            {name: site["fn"].weight for name, site in words.items()},
            {name: sites.pop(f"{name}_appearance")["fn"].concentration[:, 0] for name in words},
            cuts.ends,
            cuts.costs,
            seen["fn"].log_prob(seen["value"]) if seen else 0.0,
        )
        if sites:
            raise ValueError(f"ObjectELBO cannot account for {list(sites)}: use Trace_ELBO")
        return terms

    def best_words(self, log_odds: Tensor) -> dict[str, Tensor]:
        """The Dirichlet factors that suit these log odds."""
        sides = torch.stack([-log_odds, log_odds]).sigmoid()
        return {
            name: self.pseudo_counts[name] + self.weights[name] * (sides @ counts)
            for name, counts in self.counts.items()
        }

    def best_log_odds(self, log_odds: Tensor, words: dict[str, Tensor]) -> Tensor:
        """Each superpixel's, given its neighbours' and the words of the two sides."""
        leaning, best = torch.tanh(log_odds / 2), self.prior
        for here, there in (self.ends, self.ends.flip(0)):
            best = best.index_add(0, here, self.costs * leaning.index_select(0, there))
        for name, counts in self.counts.items():
            outside, inside = expected_log(words[name])
            best = best + counts @ (self.weights[name] * (inside - outside))
        return best

    def elbo(self, log_odds: Tensor, words: dict[str, Tensor]) -> Tensor:
        sides = torch.stack([-log_odds, log_odds])
        probs, prior = sides.sigmoid(), torch.stack([-self.prior, self.prior])
        elbo = self.clicks + total(probs * (F.logsigmoid(prior) - F.logsigmoid(sides)))
        first, second = (probs[1].index_select(0, end) for end in self.ends)
        elbo = elbo - total(self.costs * (first + second - 2 * first * second))
        for name, counts in self.counts.items():
            elbo = elbo + self.weights[name] * total((probs @ counts) * expected_log(words[name]))
            elbo = elbo - dirichlet_kl(words[name], self.pseudo_counts[name])
        return elbo


class ObjectELBO(ClosedFormELBO):
    """The bound of `Trace_ELBO` for `ObjectLayer` and `ObjectGuide`, on one set of clicks."""

    def __init__(self, optim: NaturalGradient | None = None) -> None:
        super().__init__(optim)
        self._terms: ObjectTerms | None = None

    def differentiable_loss(self, model: Any, guide: ObjectGuide, data: Clicks) -> Tensor:
        terms, log_odds, words = self._read(model, guide, data)
        return -terms.elbo(log_odds, words)

    @torch.no_grad()
    def loss_and_grads(self, model: Any, guide: ObjectGuide, data: Clicks) -> float:
        assert self.optim
        terms, log_odds, words = self._read(model, guide, data)
        best = terms.best_log_odds(log_odds, words)
        self.optim.pending = [Assignment(log_odds, best)] + [
            Assignment(words[name], value, constraints.positive)
            for name, value in terms.best_words(best).items()
        ]
        return -terms.elbo(log_odds, words).item()

    def _read(
        self, model: Any, guide: ObjectGuide, data: Clicks
    ) -> tuple[ObjectTerms, Tensor, dict[str, Tensor]]:
        first = self._terms is None
        terms = self._terms = self._terms or ObjectTerms.of(model, data)
        starts = terms.best_words(terms.prior) if first else terms.pseudo_counts
        words = {name: guide.words(name, start) for name, start in starts.items()}
        return terms, guide.log_odds(terms.prior.clone), words


def posterior_log_odds(model: ObjectLayer, clicks: Clicks) -> Tensor:
    """(N,): that each superpixel is inside the object."""
    with isolated():
        guide, optim = ObjectGuide(), NaturalGradient(1.0)
        run = Run(model, guide, clicks, optim, ObjectELBO(optim), tolerance=-math.inf)
        run.advance(STEPS)
        return run.store["params"][f"{guide.prefix}inside.logits"].detach()


def best_question(model: ObjectLayer, clicks: Clicks, probs: Tensor) -> int:
    """The superpixel at which a click is expected to put right the largest area.

    A click helps if the mask is wrong there. It then moves the doubtful superpixels on the same
    side of the mask, as far as they are correlated with it.
    """
    areas = torch.from_numpy(clicks.canvas.scene.graph.areas)
    wrong = torch.minimum(probs, 1 - probs).index_fill(0, clicks.superpixels, 0)
    marks = (wrong * areas).cumsum(0)  # the candidates are spread in proportion to the doubt
    steps = (torch.arange(CANDIDATES) + 0.5) / CANDIDATES * marks[-1]
    candidates = torch.searchsorted(marks, steps).clamp(max=len(areas) - 1).unique()
    correlations = model.covariances(clicks.canvas, candidates).sum(0) / model.variance
    same_side = (probs[candidates, None] > 0.5) == (probs > 0.5)
    gains = wrong[candidates] * ((correlations.square() * same_side) @ (wrong * areas))
    return int(candidates[gains.argmax()])
