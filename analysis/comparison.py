"""Ranking fits of the same data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from pyro import poutine
from torch import Tensor

from dpyseg.analysis.held_out import held_out_score, modelled_whole
from dpyseg.analysis.predictive import fitted_structure, given_totals, visible_rows
from dpyseg.analysis.tables import html_table
from dpyseg.inference.record import Fit
from dpyseg.models.borders import BorderConditional
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.preprocessing import Corpus, Data
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.exclusion import public

MARKS = {
    "*": (
        "conditional on the image's contours, which others may not have seen; "
        "a kernel that reads them sees them twice if the borders are observed too"
    ),
    "+": "conditional on values that its kernel reads, which other priors have not seen",
    "~": "has factors that are not normalised, so its ELBO is off by an unknown constant",
    "!": "did not converge",
}


@dataclass(frozen=True)
class Row:
    """One model and guide. With several seeds, each number is a mean over them."""

    name: str
    model: str
    guide: str
    elbo: float
    error: float  #: the Monte Carlo standard error of `elbo`
    spread: float | None  #: the standard deviation over seeds of what is ranked; None with one seed
    terms: dict[str, float]
    segments: float | None  #: regions in use, per image
    seconds: float
    #: Whether the image's contours are given: to its kernel or, in a held-out score, as borders.
    conditional: bool
    converged: bool
    held_out: float | None = None  #: nats per held-out word or superpixel
    uses_values: bool = False  #: whether the prior has seen the scene's values
    unnormalised: bool = False  #: whether the model has factors, such as terms on its labels

    @property
    def marks(self) -> str:
        """The signs that follow the name in a table. No normaliser enters a held-out score."""
        shifted = self.unnormalised and self.held_out is None
        flags = self.conditional, self.uses_values, shifted, not self.converged
        return "".join(mark for mark, flag in zip(MARKS, flags, strict=True) if flag)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Rows ranked from the best down. Index it by rank or by name; print it for a table."""

    rows: tuple[Row, ...]
    unit: str = "word"  #: what held-out scores are per: "word" or "superpixel"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: int | str) -> Row:
        return {row.name: row for row in self.rows}[key] if isinstance(key, str) else self.rows[key]

    def records(self) -> list[dict[str, Any]]:
        """Plain dictionaries, for JSON or `pandas.DataFrame`."""
        return [asdict(row) for row in self.rows]

    def legend(self) -> list[str]:
        """The meaning of each mark that a row has."""
        marks = "".join(row.marks for row in self.rows)
        return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in marks]

    def _table(self) -> tuple[list[str], list[list[str]], list[str]]:
        terms = list(dict.fromkeys(name for row in self.rows for name in row.terms))
        cells = [_cells(row, terms) for row in self.rows]
        notes = self.legend()
        if self.rows[0].held_out is not None:
            notes.append(f"held out: nats per {self.unit}")
        return list(cells[0]), [list(row.values()) for row in cells], notes

    def __repr__(self) -> str:
        header, rows, notes = self._table()
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{'<' if n < 3 else '>'}{widths[n]}}" for n, cell in enumerate(line))
            for line in (header, *rows)
        ]
        return "\n".join(lines + notes)

    def _repr_html_(self) -> str:
        return html_table(*self._table())


def _cells(row: Row, terms: list[str]) -> dict[str, str]:
    def number(value: float | None, digits: int = 1) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    name = row.name + row.marks
    if row.held_out is None:
        ranked = {"ELBO": number(row.elbo), "error": number(row.error)}
        ranked["spread"] = number(row.spread)
        ranked |= {term: number(row.terms.get(term)) for term in terms}
    else:  # these ELBOs may not be comparable, so they are not put side by side
        ranked = {"held out": number(row.held_out, 4), "spread": number(row.spread, 4)}
    usage = {"segments": number(row.segments), "seconds": number(row.seconds, 2)}
    return {"name": name, "model": row.model, "guide": row.guide} | ranked | usage


@public
def compare(
    fits: Mapping[str, Fit | Sequence[Fit]],
    *,
    seeds: int = 1,
    held_out: str | None = None,
) -> Comparison:
    """Rank fits by ELBO or, with `held_out`, by how well they predict hidden superpixels.

    Parameters
    ----------
    fits
        For each name, a fit, or a list of fits of one model with different seeds.
    seeds
        Each model is refitted until it has this many fits, to measure their spread.
    held_out
        The name of a histogram or of values. Each model is refitted with a fifth of the
        superpixels hidden, once per seed, and scored on them: per word if any of the models is
        multinomial, and otherwise by its density. This ranks models whose ELBOs do not compare.
        For a corpus, ``"tokens"`` hides a fifth of each document's tokens.

    Raises
    ------
    ValueError
        If the ELBOs are of different data or weights, or only some are given the counts' totals.
        The message names the difference.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> data = dpyseg.preprocess(skimage.data.coffee())
    >>> models = {"hpy": dpyseg.models.HPY(), "dpy": dpyseg.models.DPY()}
    >>> table = dpyseg.compare({name: dpyseg.fit(model, data) for name, model in models.items()})
    >>> table[0].name
    'dpy'
    """
    if not isinstance(fits, Mapping) or any(
        not isinstance(f, Fit | Iterable) for f in fits.values()
    ):
        raise TypeError('compare takes fits by name, as in {"dpy": fit, "hpy": other}')
    groups = {name: [each] if isinstance(each, Fit) else list(each) for name, each in fits.items()}
    named = [(name, fit) for name, group in groups.items() for fit in group]
    if not groups or not all(groups.values()):
        raise ValueError("compare needs at least one fit, and one for each name")
    for _, fit in named:
        check_request(fit.data, seeds, held_out)
    for name, fit in named[1:]:
        difference = _difference(_scored(named[0][1], held_out), _scored(fit, held_out))
        if difference:
            advice = (
                "" if held_out else "; held_out= ranks fits by counts or values that they share"
            )
            raise ValueError(f"cannot rank {named[0][0]!r} against {name!r}: {difference}{advice}")
    # Every model must be scored on the same hidden superpixels.
    splits = max(seeds, *map(len, groups.values()))
    whole = [held_out in modelled_whole(fit) for _, fit in named] if held_out else [False]
    if held_out and _is_values(named[0][1].data, held_out) and not all(whole):
        lacking = named[whole.index(False)][0]
        raise ValueError(f"cannot score {lacking!r}: it has no Likelihood of {held_out!r}")
    rows = [
        _held_out_row(name, group, held_out, splits, per_word=any(whole) and not all(whole))
        if held_out
        else _row(name, _repeated(group, seeds))
        for name, group in groups.items()
    ]
    rows.sort(key=lambda row: -(row.elbo if row.held_out is None else row.held_out))
    return Comparison(tuple(rows), "superpixel" if all(whole) else "word")


def check_request(data: Data | Corpus, seeds: int, held_out: str | None) -> None:
    check_count("seeds", seeds, 1000)
    names = list(dict.fromkeys(name for name, _, _ in data.named_measurements()))
    if held_out is not None and held_out not in names:
        raise ValueError(f"the data has no histogram {held_out!r}, only {names}")


def _is_values(data: Data | Corpus, name: str) -> bool:
    return isinstance(data, Data) and name in data[0].values


class _Scored(NamedTuple):
    """A table of which a score is a probability."""

    kind: str
    table: Tensor
    weight: float = 1.0
    given_totals: bool = False
    hidden: tuple[int, ...] = ()  #: the superpixels that are not observed, counted over all images


def _scored(fit: Fit, held_out: str | None) -> dict[str, _Scored]:
    """By the name that messages give to each table."""
    data, tables = fit.data, {}
    scored: dict[str, _Scored] = {}
    visible = np.concatenate([*map(visible_rows, data)]) if isinstance(data, Data) else True
    hidden = tuple(np.flatnonzero(np.logical_not(visible)).tolist())
    for name, title, x in data.named_measurements():
        kind = "values" if _is_values(data, name) else "counts"
        tables[id(x)] = title, kind
        scored |= {title: _Scored(kind, x, hidden=hidden)} if name == held_out else {}
    for site in () if held_out else fitted_structure(fit).sites.values():
        if site.observed and site.value.numel():  # a factor has no value: it is part of the model
            title, kind = tables.get(id(site.value), (repr(site.name), "values"))
            own = _Scored(kind, site.value, site.scale, given_totals(site))
            if isinstance(site.prior, ClassConditional):
                own = own._replace(weight=site.scale * site.prior.weight, hidden=hidden)
            elif isinstance(site.prior, BorderConditional):
                own = own._replace(kind="contours")
            scored[title] = own
    return scored


def _difference(first: dict[str, _Scored], second: dict[str, _Scored]) -> str | None:
    for name in sorted(first.keys() ^ second.keys()):
        borders = (first | second)[name].kind == "contours"
        advice = " (declare both with borders=None, or both with borders=Borders())"
        return f"only one of them observes {name}{advice if borders else ''}"
    for name, one in first.items():
        other = second[name]
        if not np.array_equal(one.table.cpu(), other.table.cpu()):
            return f"the {one.kind} of {name} differ"
        if one.hidden != other.hidden:
            return f"different superpixels of {name} are visible"
        if one.given_totals != other.given_totals:
            return f"only one of them is multinomial, and so takes the totals of {name} as given"
        if not math.isclose(one.weight, other.weight, rel_tol=1e-6):
            weights = f"{one.weight:.4g} and {other.weight:.4g}"
            cause = "" if one.kind == "contours" else ", set by detail and feature_weights"
            return f"the likelihood weights of {name} differ ({weights}{cause})"
    return None


def _repeated(group: list[Fit], seeds: int) -> list[Fit]:
    unused = max(fit.options.seed for fit in group) + 1
    return group + [group[0].refit(seed) for seed in range(unused, unused + seeds - len(group))]


def _row(name: str, group: list[Fit]) -> Row:
    first, elbos = group[0], [fit.elbo for fit in group]
    segments = [len(np.unique(p.argmax(1))) for fit in group for p in fit.responsibilities]
    structure = fitted_structure(first)
    bases = [image.basis for image in structure.images if image.basis]
    return Row(
        name=name,
        model=_title(first.declared),
        guide=_title(first.guide),
        elbo=fmean(elbos),
        error=math.hypot(*(fit.elbo_error for fit in group)) / len(group),
        spread=stdev(elbos) if len(elbos) > 1 else None,
        terms={term: fmean(fit.terms.get(term, 0.0) for fit in group) for term in first.terms},
        segments=fmean(segments) if segments else None,
        seconds=fmean(fit.seconds for fit in group),
        conditional=any(basis.uses_contours for basis in bases),
        uses_values=any(basis.uses_values for basis in bases),
        unnormalised=any(site.observed and not site.value.numel() for site in structure.others),
        converged=all(fit.converged for fit in group),
    )


def _held_out_row(name: str, group: list[Fit], table: str, splits: int, per_word: bool) -> Row:
    """`per_word` scores a model by words even if its own score would be a density."""
    score = (
        partial(held_out_score, group[0], per_word=True) if per_word else group[0].held_out_score
    )
    scores = [score(table, seed) for seed in range(splits)]
    spread = stdev(scores) if splits > 1 else None
    row = _row(name, group)
    # The borders of a hidden superpixel are still observed, and hint at its class.
    seen = row.conditional or any(image.borders for image in fitted_structure(group[0]).images)
    return replace(row, held_out=fmean(scores), spread=spread, conditional=seen)


def _title(program: Any) -> str:
    program = poutine.unwrap(program)
    return getattr(program, "__name__", type(program).__name__)
