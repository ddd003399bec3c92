"""A reference posterior: its chains, how well they mixed, and how far the guide is from them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpyseg.analysis.arviz_export import chains_to_arviz
from dpyseg.analysis.convergence import (
    HIGHEST_R_HAT,
    LOWEST_ESS,
    Mixing,
    coassignment,
    invariants,
    labels_of,
    pair_mixing,
)
from dpyseg.analysis.footing import MARKS, Caveats
from dpyseg.analysis.predictive import fitted_structure
from dpyseg.analysis.tables import html_table, text_table
from dpyseg.inference.draws import Latents
from dpyseg.inference.record import Fit
from dpyseg.inference.reference.annealing import log_mean
from dpyseg.inference.reference.run import Samples
from dpyseg.models.tracing.structure import Structure
from dpyseg.preprocessing.checks import check_seed
from dpyseg.preprocessing.exclusion import lazy_property, public

HEADER = ("", "reference", "90%", "guide", "90%", "R-hat", "ESS")
MOST_RISE = 1.0  # nats, before the annealing is called too short


class Quantity(NamedTuple):
    """A number that describes each draw, and does not depend on how regions are numbered."""

    draws: np.ndarray  #: (chains, draws)
    guide: np.ndarray | None  #: the same number in draws from the guide; None for log densities
    r_hat: float  #: NaN if the number never changes
    ess: float  #: the bulk effective sample size; NaN likewise


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """What `dpyseg.reference` returns. Print it for a report."""

    fit: Fit  #: the fit whose model was sampled
    _samples: Samples

    @lazy_property
    def _structure(self) -> Structure:
        return fitted_structure(self.fit)

    @property
    def draws(self) -> Latents:
        """Every latent site of the model, with axes of chains and of draws in front."""
        return self._samples.draws.latents

    @property
    def starts(self) -> tuple[str, ...]:
        """Where each chain began."""
        return self._samples.starts

    @lazy_property
    def quantities(self) -> dict[str, Quantity]:
        """The log densities, the numbers and sizes of classes, and each scalar added site."""
        kept, structure = self._samples.draws, self._structure
        drawn = {"log_joint": kept.log_joint, "log_likelihood": kept.log_likelihood}
        drawn |= invariants(self.draws, structure)
        guide = invariants(self._samples.guide, structure)
        return {name: Quantity(x, guide.get(name), *Mixing.of(x)) for name, x in drawn.items()}

    @lazy_property
    def _pairs(self) -> tuple[Mixing, float]:
        return pair_mixing(self.draws, self._structure, self.fit.data)

    @property
    def _worst(self) -> Mixing:
        own = [Mixing(each.r_hat, each.ess) for each in self.quantities.values()]
        return Mixing.worst([*own, self._pairs[0]])

    @property
    def r_hat(self) -> float:
        """The highest R-hat of the `quantities`, and of whether two superpixels are together."""
        return self._worst.r_hat

    @property
    def ess(self) -> float:
        """The lowest effective sample size of the same."""
        return self._worst.ess

    @property
    def converged(self) -> bool:
        """Whether `r_hat` is at most 1.05 and `ess` at least 100."""
        return not self._worst.poor

    @property
    def unsettled_pairs(self) -> float:
        """The share of the pairs of superpixels that miss either limit."""
        return self._pairs[1]

    @lazy_property
    def coassignment(self) -> list[np.ndarray]:
        """For each image, (N, N): the probability that two superpixels lie in one region."""
        return [*map(coassignment, labels_of(self.draws, self._structure))]

    @lazy_property
    def guide_coassignment(self) -> list[np.ndarray]:
        """The same under the guide."""
        return [*map(coassignment, labels_of(self._samples.guide, self._structure))]

    @property
    def guide_distance(self) -> float:
        """The mean absolute difference between `guide_coassignment` and `coassignment`."""
        return _distance(self.guide_coassignment, self.coassignment)

    @lazy_property
    def chain_distance(self) -> float:
        """The same between two halves of the chains, which is a rough measure of the noise."""
        labels = labels_of(self.draws, self._structure)
        return _distance(*([coassignment(own[half::2]) for own in labels] for half in (0, 1)))

    @property
    def annealed_evidence(self) -> float:
        """The log evidence as annealing estimates it: a stochastic lower bound, in nats."""
        return log_mean(self._samples.log_weights)[0]

    @property
    def log_evidence(self) -> float:
        """The tighter of `annealed_evidence` and the fit's ELBO, which are on one scale."""
        return max(self.annealed_evidence, self.fit.elbo)

    @property
    def evidence_error(self) -> float:
        """The standard error over the runs, and what the estimate gained from their length.

        Short runs are all too low together, so their spread alone would promise too much. Neither
        part counts modes that no run has reached.
        """
        spread = log_mean(self._samples.log_weights)[1]
        return math.hypot(spread, self._rise, self.log_evidence - self.annealed_evidence)

    @property
    def _rise(self) -> float:
        return max(self.annealed_evidence - log_mean(self._samples.short_log_weights)[0], 0.0)

    @property
    def gap(self) -> float:
        """`log_evidence` less the ELBO: about the least that the guide's KL divergence can be."""
        return self.log_evidence - self.fit.elbo

    @lazy_property
    def notes(self) -> list[str]:
        """What limits the trust that these draws and this evidence deserve."""
        notes = []
        if not self.converged:
            poor = [name for name, x in self.quantities.items() if Mixing(x.r_hat, x.ess).poor]
            poor += [f"{self.unsettled_pairs:.1%} of the pairs"] * self._pairs[0].poor
            notes.append(
                f"The chains have not converged, which needs R-hat at most {HIGHEST_R_HAT} and ESS "
                f"at least {LOWEST_ESS}. That is missed by {', '.join(poor)}, and the evidence may "
                "be too low. Raise draws."
            )
        if (miss := self.log_evidence - self.annealed_evidence) > MOST_RISE:
            notes.append(f"Annealing ended {miss:.1f} nats below the ELBO. Raise annealing.")
        elif not self.gap:
            notes.append("Annealing is no tighter than the ELBO, so the guide may be nearly exact.")
        elif self._rise > MOST_RISE:
            notes.append(
                f"Shorter runs of annealing gave {self._rise:.1f} nats less, so longer ones may "
                "give more. Raise annealing."
            )
        if Caveats.of(self.fit).unnormalised:
            notes.append(f"The model {MARKS['~']}, as is its evidence.")
        return notes

    @public
    def to_arviz(self, seed: int = 0) -> Any:
        """The chains as an ``xarray.DataTree``, with the groups and scores of `Fit.to_arviz`.

        The posterior also holds the `quantities`. Judge convergence on those: regions keep the
        numbers that the sampler gave them, which are depths and change from draw to draw.
        """
        check_seed(seed)
        tree = chains_to_arviz(self.fit, self.draws, self._samples.draws.log_joint.shape, seed)
        added = {
            name: (("chain", "draw"), each.draws)
            for name, each in self.quantities.items()
            if name not in self.draws
        }
        tree["posterior"].dataset = tree["posterior"].to_dataset().assign(added)
        tree["posterior"].attrs["starts"] = list(self.starts)
        return tree

    def _rows(self) -> list[list[str]]:
        rows = [
            [name, *_described(each.draws), *_described(each.guide), *_mixing(each)]
            for name, each in self.quantities.items()
        ]
        return [*rows, ["worst pair", "", "", "", "", *_mixing(self._pairs[0])]]

    def _lines(self) -> list[str]:
        chains, draws = self._samples.draws.log_joint.shape
        state = "converged" if self.converged else "NOT converged"
        return [
            f"{chains} chains of {draws} draws: {state}.",
            f"Log evidence: at least about {self.log_evidence:.2f} ± {self.evidence_error:.2f}, "
            f"which is {self.gap:.2f} above the ELBO.",
            f"Co-assignment of pairs: the guide is off by {self.guide_distance:.3f} on average, "
            f"and halves of the chains differ by {self.chain_distance:.3f}.",
            *self.notes,
        ]

    def __repr__(self) -> str:
        return "\n".join([text_table(HEADER, self._rows(), {0}), "", *self._lines()])

    def _repr_html_(self) -> str:
        return html_table(HEADER, self._rows(), self._lines())


def _distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    total = sum(
        np.abs(one - other).sum(dtype=float) for one, other in zip(first, second, strict=True)
    )
    return float(total / max(sum(own.size - len(own) for own in first), 1))


def _described(draws: np.ndarray | None) -> list[str]:
    """The mean, and the central interval."""
    if draws is None:
        return ["", ""]
    numbers = draws.mean(), *np.quantile(draws, [0.05, 0.95])
    mean, low, high = (
        f"{x:.1f}".removesuffix(".0") if abs(x) >= 10 else f"{x:.3g}" for x in numbers
    )
    return [mean, f"{low} to {high}"]


def _mixing(own: Mixing | Quantity) -> list[str]:
    return ["constant", ""] if np.isnan(own.r_hat) else [f"{own.r_hat:.2f}", f"{own.ess:.0f}"]
