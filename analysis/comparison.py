"""Ranking fits of the same data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import numpy as np
from pyro import poutine

from dpyseg.analysis import footing
from dpyseg.analysis.footing import Caveats, Labellings, is_values, mismatch, scored_tables
from dpyseg.analysis.held_out import held_out_score, modelled_whole
from dpyseg.analysis.paired import BIAS, Estimate, verdicts
from dpyseg.analysis.tables import html_table, text_table
from dpyseg.inference.record import Fit
from dpyseg.preprocessing import Corpus, Data
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.exclusion import public

UNRANKED = "not ranked"


@dataclass(frozen=True)
class Row:
    """One model and guide. With several seeds, the ELBO and its terms are the median fit's, so
    that no lucky seed decides a ranking. The other numbers are means."""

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
    #: "first" or, against that row, "worse", "within the noise", "within the bias", "too few fits
    #: to tell", or "not ranked" for an ELBO that is off by a constant of its own.
    verdict: str = "first"

    @property
    def marks(self) -> str:
        """The signs that follow the name in a table. No normaliser enters a held-out score."""
        shifted = self.unnormalised and self.held_out is None
        return footing.marks(self.conditional, self.uses_values, shifted, self.converged)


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
        return footing.legend("".join(row.marks for row in self.rows))

    def _table(self) -> tuple[list[str], list[list[str]], list[str]]:
        terms = list(dict.fromkeys(name for row in self.rows for name in row.terms))
        cells = [_cells(row, terms) for row in self.rows]
        notes = self.legend()
        notes += [footing.BIAS_NOTE] * any(row.verdict == BIAS for row in self.rows)
        if self.rows[0].held_out is not None:
            notes.append(f"held out: nats per {self.unit}")
        return list(cells[0]), [list(row.values()) for row in cells], notes

    def __repr__(self) -> str:
        header, rows, notes = self._table()
        return "\n".join([text_table(header, rows, left=range(4)), *notes])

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
    titles = {"name": name, "verdict": row.verdict, "model": row.model, "guide": row.guide}
    return titles | ranked | usage


@public
def compare(
    fits: Mapping[str, Fit | Sequence[Fit]],
    *,
    seeds: int = 3,
    held_out: str | None = None,
) -> Comparison:
    """Rank fits by ELBO or, with `held_out`, by how well they predict hidden superpixels.

    Parameters
    ----------
    fits
        For each name, a fit, or a list of fits of one model with different seeds.
    seeds
        Each model is refitted until it has this many fits, to tell a difference from the
        luck of a seed. The verdicts are about this data alone: `study` speaks of many images.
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
        difference = mismatch(scored_tables(named[0][1], held_out), scored_tables(fit, held_out))
        if difference:
            advice = (
                "" if held_out else "; held_out= ranks fits by counts or values that they share"
            )
            raise ValueError(f"cannot rank {named[0][0]!r} against {name!r}: {difference}{advice}")
    # Every model must be scored on the same hidden superpixels.
    splits = max(seeds, *map(len, groups.values()))
    whole = [held_out in modelled_whole(fit) for _, fit in named] if held_out else [False]
    if held_out and is_values(named[0][1].data, held_out) and not all(whole):
        lacking = named[whole.index(False)][0]
        raise ValueError(f"cannot score {lacking!r}: it has no Likelihood of {held_out!r}")
    if held_out:
        per_word = any(whole) and not all(whole)
        rows = _by_prediction(groups, held_out, splits, per_word)
    else:
        rows = _by_elbo({name: _repeated(group, seeds) for name, group in groups.items()})
    return Comparison(tuple(rows), "superpixel" if all(whole) else "word")


def check_request(data: Data | Corpus, seeds: int, held_out: str | None) -> None:
    check_count("seeds", seeds, 1000)
    names = list(dict.fromkeys(name for name, _, _ in data.named_measurements()))
    if held_out is not None and held_out not in names:
        raise ValueError(f"the data has no histogram {held_out!r}, only {names}")


def _repeated(group: list[Fit], seeds: int) -> list[Fit]:
    unused = max(fit.options.seed for fit in group) + 1
    return group + [group[0].refit(seed) for seed in range(unused, unused + seeds - len(group))]


def _by_elbo(groups: dict[str, list[Fit]]) -> list[Row]:
    """An ELBO with factors that are not normalised could be any height, so it goes below."""
    rows = [_row(name, group) for name, group in groups.items()]
    rows.sort(key=lambda row: (row.unnormalised, -row.elbo))
    models = {name: group[0].declared for name, group in groups.items()}
    ranked = [
        row
        for row in rows
        if not row.unnormalised or footing.same_constant(models[row.name], models[rows[0].name])
    ]
    labellings = {name: Labellings.of(group[0]) for name, group in groups.items()}
    estimates, slacks = [], []
    for one, other in combinations(ranked, 2):
        ours, theirs = ([fit.elbo for fit in groups[row.name]] for row in (one, other))
        estimates.append(Estimate.between(ours, theirs, math.hypot(one.error, other.error)))
        first, second = labellings[one.name], labellings[other.name]
        differ = footing.sticks_differ(first.sticks, second.sticks)
        slacks.append(max(first.slack, second.slack) * differ)
    unranked = [replace(row, verdict=UNRANKED) for row in rows if row not in ranked]
    return _judged(ranked, estimates, slacks) + unranked


def _by_prediction(
    groups: dict[str, list[Fit]], table: str, splits: int, per_word: bool
) -> list[Row]:
    """`per_word` scores a model by words even if its own score would be a density."""
    rows, scores = [], {}
    for name, group in groups.items():
        fit = group[0]
        score = partial(held_out_score, fit, per_word=True) if per_word else fit.held_out_score
        own = scores[name] = np.array([score(table, seed) for seed in range(splits)])
        row, spread = _row(name, group), float(own.std(ddof=1)) if splits > 1 else None
        seen = row.conditional or Caveats.of(fit).observes_borders
        rows.append(replace(row, held_out=fmean(own), spread=spread, conditional=seen))
    rows.sort(key=lambda row: -fmean(scores[row.name]))
    gaps = [scores[one.name] - scores[other.name] for one, other in combinations(rows, 2)]
    return _judged(rows, [Estimate.of(gap[None]) for gap in gaps], [0.0] * len(gaps))


def _judged(rows: list[Row], estimates: list[Estimate], slacks: list[float]) -> list[Row]:
    """Given the differences of all pairs, which begin with those of the first row."""
    doubts = verdicts(estimates, slacks)[1]
    others = zip(rows[1:], doubts, strict=False)
    return [rows[0], *(replace(row, verdict=doubt or "worse") for row, doubt in others)]


def _row(name: str, group: list[Fit]) -> Row:
    first, elbos, caveats = group[0], [fit.elbo for fit in group], Caveats.of(group[0])
    middle = sorted(group, key=lambda fit: fit.elbo)[(len(group) - 1) // 2 : len(group) // 2 + 1]
    segments = [len(np.unique(p.argmax(1))) for fit in group for p in fit.responsibilities]
    return Row(
        name=name,
        model=_title(first.declared),
        guide=_title(first.guide),
        elbo=fmean(fit.elbo for fit in middle),
        error=math.hypot(*(fit.elbo_error for fit in middle)) / len(middle),
        spread=stdev(elbos) if len(elbos) > 1 else None,
        terms={term: fmean(fit.terms.get(term, 0.0) for fit in middle) for term in first.terms},
        segments=fmean(segments) if segments else None,
        seconds=fmean(fit.seconds for fit in group),
        conditional=caveats.reads_contours,
        uses_values=caveats.reads_values,
        unnormalised=caveats.unnormalised,
        converged=all(fit.converged for fit in group),
    )


def _title(program: Any) -> str:
    program = poutine.unwrap(program)
    return getattr(program, "__name__", type(program).__name__)
