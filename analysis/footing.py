"""What a fit's ELBO is a probability of, and so which other ELBOs it can be set against."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
from pyro.distributions import Beta
from torch import Tensor

from dpyseg.analysis.predictive import fitted_structure, given_totals, visible_rows
from dpyseg.inference.record import Fit
from dpyseg.models.borders import BorderConditional
from dpyseg.models.distributions import ProbitBeta
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.preprocessing import Corpus, Data

MARKS = {
    "*": (
        "conditional on the image's contours, which others may not have seen; "
        "a kernel that reads them sees them twice if the borders are observed too"
    ),
    "+": "conditional on values that its kernel reads, which other priors have not seen",
    "~": "has factors that are not normalised, so its ELBO is off by an unknown constant",
    "!": "did not converge",
}
OTHER_STICKS = "other"
BIAS_NOTE = (
    "A guide holds one labelling of the regions, which biases ELBOs against a larger discount. So "
    "between different sticks a lead must exceed the log of the number of labellings. Held-out "
    "scores have no such bias."
)


def marks(conditional: bool, uses_values: bool, unnormalised: bool, converged: bool) -> str:
    """The signs that follow a name in a table."""
    flags = conditional, uses_values, unnormalised, not converged
    return "".join(mark for mark, flag in zip(MARKS, flags, strict=True) if flag)


def legend(used: str) -> list[str]:
    return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]


class Caveats(NamedTuple):
    """What gives a model an advantage that is not its prior's or its likelihood's."""

    reads_contours: bool  #: whether its kernel does
    reads_values: bool  #: whether its kernel does
    observes_borders: bool  #: those of a held-out superpixel too, which hint at its class
    unnormalised: bool  #: whether it has factors, such as terms on its labels

    @classmethod
    def of(cls, fit: Fit) -> Caveats:
        structure = fitted_structure(fit)
        bases = [image.basis for image in structure.images if image.basis]
        return cls(
            any(basis.uses_contours for basis in bases),
            any(basis.uses_values for basis in bases),
            any(image.borders for image in structure.images),
            any(site.observed and not site.value.numel() for site in structure.others),
        )


class Labellings(NamedTuple):
    """How far an ELBO may be short of the evidence because its guide holds a single labelling.

    K regions can take T labels in T! / (T - K)! ways. The evidence sums over them all, and the
    guide holds about the likeliest, so the log of that number bounds what it leaves out. Between
    equal priors on the sticks, the loss is much the same and cancels. Between others it does not:
    a larger discount spreads its mass over more labellings, and loses even on its own draws.
    """

    sticks: str  #: their priors, or `OTHER_STICKS` if no two numbers describe one
    slack: float  #: the bound, in nats

    @classmethod
    def of(cls, fit: Fit) -> Labellings:
        structure = fitted_structure(fit)
        sites = [site for i in structure.images for site in (i.sticks, i.category_sticks) if site]
        priors = dict.fromkeys(_sticks(site.prior) for site in sites)
        random = any(n.endswith(("discount", "concentration")) for n in structure.hyperparameters)
        choices = list(fit.responsibilities) if structure.images else []
        choices += [np.concatenate(fit.class_probs())] if fit.category_probs else []
        slack = sum(math.log(math.perm(p.shape[1], len(np.unique(p.argmax(1))))) for p in choices)
        return cls(OTHER_STICKS if random or OTHER_STICKS in priors else "; ".join(priors), slack)


def sticks_differ(first: Any, second: Any) -> Any:
    """Of two `Labellings.sticks`, or of arrays of them."""
    return (first != second) | (first == OTHER_STICKS)


def _sticks(prior: Any) -> str:
    beta = prior.sticks if type(prior) is ProbitBeta else prior
    if type(beta) is not Beta:
        return OTHER_STICKS
    discount = 1 - beta.concentration1.flatten()[0].item()
    concentration = beta.concentration0.flatten()[0].item() - discount
    return f"discount {discount:.3g}, concentration {round(concentration, 5) + 0.0:.3g}"


class Scored(NamedTuple):
    """A table of which a score is a probability. It is small, and JSON can hold it."""

    kind: str
    content: str  #: a hash of the table
    weight: float = 1.0
    given_totals: bool = False
    visible: str = ""  #: a hash of which superpixels are observed; empty if all are


def scored_tables(fit: Fit, held_out: str | None = None) -> dict[str, Scored]:
    """Those behind the ELBO, or a held-out score, by the name that messages give to each."""
    data, tables = fit.data, {}
    scored: dict[str, Scored] = {}
    rows = np.concatenate([*map(visible_rows, data)]) if isinstance(data, Data) else True
    visible = "" if np.all(rows) else _hash(rows)
    for name, title, x in data.named_measurements():
        kind = "values" if is_values(data, name) else "counts"
        tables[id(x)] = title, kind
        scored |= {title: Scored(kind, _hash(x), visible=visible)} if name == held_out else {}
    for site in () if held_out else fitted_structure(fit).sites.values():
        if site.observed and site.value.numel():  # a factor has no value: it is part of the model
            title, kind = tables.get(id(site.value), (repr(site.name), "values"))
            own = Scored(kind, _hash(site.value), float(site.scale), given_totals(site))
            if isinstance(site.prior, ClassConditional):
                own = own._replace(weight=float(site.scale * site.prior.weight), visible=visible)
            elif isinstance(site.prior, BorderConditional):
                own = own._replace(kind="contours")
            scored[title] = own
    return scored


def mismatch(first: dict[str, Scored], second: dict[str, Scored]) -> str | None:
    """Why scores of these tables cannot be ranked, or None if they can."""
    for name in sorted(first.keys() ^ second.keys()):
        borders = (first | second)[name].kind == "contours"
        advice = " (declare both with borders=None, or both with borders=Borders())"
        return f"only one of them observes {name}{advice if borders else ''}"
    for name, one in first.items():
        other = second[name]
        if one.content != other.content:
            return f"the {one.kind} of {name} differ"
        if one.visible != other.visible:
            return f"different superpixels of {name} are visible"
        if one.given_totals != other.given_totals:
            return f"only one of them is multinomial, and so takes the totals of {name} as given"
        if not math.isclose(one.weight, other.weight, rel_tol=1e-6):
            weights = f"{one.weight:.4g} and {other.weight:.4g}"
            cause = "" if one.kind == "contours" else ", set by detail and feature_weights"
            return f"the likelihood weights of {name} differ ({weights}{cause})"
    return None


def same_constant(first: Any, second: Any) -> bool:
    """Whether two models with factors are known to lack the same normaliser: they are one model."""
    try:
        return first is second or bool(first == second)
    except RuntimeError, ValueError:  # a part of the user's holds arrays
        return False


def is_values(data: Data | Corpus, name: str) -> bool:
    return isinstance(data, Data) and name in data[0].values


def _hash(table: Any) -> str:
    """The same for equal numbers of any type. Adding zero takes the sign from a zero."""
    numbers = np.asarray(table.detach().cpu() if isinstance(table, Tensor) else table, float) + 0.0
    return hashlib.sha256(repr(numbers.shape).encode() + numbers.tobytes()).hexdigest()[:16]
