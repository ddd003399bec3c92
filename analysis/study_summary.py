"""A study in tables and plain sentences."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from dpyseg.analysis.footing import BIAS_NOTE, legend
from dpyseg.analysis.paired import BIAS, LEVEL, NOISE, UNTESTED
from dpyseg.analysis.tables import html_table, text_table

WIDTH = 100  # of a paragraph in a terminal
FEW = 10  # images or seeds


class Measure(NamedTuple):
    title: str
    sign: int  #: 1 if higher is better
    digits: int

    @property
    def heading(self) -> str:
        return f"{self.title} ({'higher' if self.sign > 0 else 'lower'} is better)"


MEASURES = {
    "elbo": Measure("ELBO in nats per image", 1, 1),
    "held_out": Measure("Held-out score", 1, 4),
    "covering": Measure("Covering", 1, 3),
    "pri": Measure("PRI", 1, 3),
    "vi": Measure("VI in bits", -1, 3),
}


class Section(NamedTuple):
    """The variants that one measure ranks together."""

    heading: str
    header: list[str]
    rows: list[list[str]]
    finding: str


@dataclass(frozen=True, repr=False)
class Summary:
    """What `Study.summary` returns. Print it, or display it in a notebook."""

    title: str
    sections: list[Section]
    notes: list[str]

    @classmethod
    def of(
        cls, fits: pd.DataFrame, rankings: Mapping[str, pd.DataFrame], notes: Sequence[str]
    ) -> Summary:
        counts = {name: fits[name].nunique() for name in ("variant", "image", "seed")}
        title = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items())
        sections = [
            _section(MEASURES[measure], group, counts["image"])
            for measure, ranking in rankings.items()
            for _, group in ranking.groupby("against", sort=False)
        ]
        own = legend("".join(mark for each in rankings.values() for mark in each["marks"]))
        if sections:
            own.append(_method(counts["image"], counts["seed"]))
        elif counts["variant"] > 1 and rankings:
            own.append("Nothing ranks these variants: give the study held_out, or truths.")
        if "elbo" in rankings and counts["variant"] > 1:
            measured = fits.dropna(subset="elbo")["variant"].unique()
            if alone := [name for name in measured if name not in rankings["elbo"].index]:
                own.append(f"No other variant's ELBO compares with that of {_listed(alone)}.")
        own += [BIAS_NOTE] * any(each["verdict"].eq(BIAS).any() for each in rankings.values())
        stopped = fits.loc[fits["converged"].eq(False).fillna(False), "variant"].value_counts()
        own += [
            f"{count} of the fits of {name} did not converge" for name, count in stopped.items()
        ]
        sections = sections or _plain_means(fits, rankings)
        return cls(f"A study of {title}", sections, [*own, *notes])

    def __repr__(self) -> str:
        parts = [self.title]
        for heading, header, rows, finding in self.sections:
            table = text_table(header, rows, left=(0, header.index("verdict") if finding else 0))
            parts.append("\n".join([heading, table, *textwrap.wrap(finding, WIDTH)]))
        notes = [textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in self.notes]
        return "\n\n".join([*parts, "\n".join(notes)]).rstrip()

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{escape(self.title)}</b></p>"]
        for heading, header, rows, finding in self.sections:
            parts.append(f"<p><b>{escape(heading)}.</b> {escape(finding)}</p>")
            parts.append(html_table(header, rows))
        parts += [f"<p><small>{escape(note)}</small></p>" for note in self.notes]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _method(images: int, seeds: int) -> str:
    units, count = ("images", images) if images > 1 else ("seeds", seeds)
    sentences = [f"Differences are paired by image and seed, ± their standard error over {units}."]
    sentences += ["They speak of this image alone."] * (images == 1)
    if count < FEW:
        sentences.append(f"With so few {units} that error is rough, and only a wide lead counts.")
    sentences.append("Wins is the share of images on which the variant is the better.")
    sentences.append(f"p allows for all pairs and measures together, and must be under {LEVEL}.")
    return " ".join(sentences)


def _section(measure: Measure, ranking: pd.DataFrame, images: int) -> Section:
    against, rows = ranking["against"].iloc[0], []
    outcomes: dict[str, list[str]] = {}
    partial = (ranking["images"] < images).any()
    row: Any
    for row in ranking.itertuples():
        outcome = outcome_of(row)
        gap = "" if pd.isna(row.difference) else f"{row.difference:+.{measure.digits}f}"
        gap += "" if pd.isna(row.error) else f" ± {row.error:.{measure.digits}f}"
        wins = "" if pd.isna(row.wins) else f"{row.wins:.0%}"
        wins += f" of {row.images:.0f}" if wins and partial else ""
        p = "" if pd.isna(row.p) else f"{row.p:.3f}" if row.p >= 0.001 else "<0.001"
        mean = f"{row.mean:.{measure.digits}f}"
        rows.append([row.Index + row.marks, mean, gap, wins, p, outcome])
        outcomes.setdefault(outcome, []).append(row.Index)
    sentences = {
        "worse": "{0} beats {1}.",
        "better": "{0} loses to {1}.",
        NOISE: "{0} cannot be told from {1}: the difference is within the noise.",
        BIAS: "{0} cannot be told from {1}: the guide's bias could explain the difference.",
        UNTESTED: "It takes more images or seeds to tell {0} from {1}.",
    }
    said = [
        text.format(_listed([against]), _listed(outcomes[k]))
        for k, text in sentences.items()
        if k in outcomes
    ]
    header = ["variant", "mean", f"less {against}", "wins", "p", "verdict"]
    return Section(measure.heading, header, rows, " ".join(said))


def outcome_of(row: Any) -> str:
    """The verdict on a row of a ranking, from the side of its variant."""
    if not row.p <= LEVEL:
        return row.verdict
    return "better" if row.verdict == f"{row.Index} wins" else "worse"


def _plain_means(fits: pd.DataFrame, measures: Mapping[str, Any]) -> list[Section]:
    """What is left to show of a lone variant."""
    if fits["variant"].nunique() > 1 or not measures:
        return []
    means = fits.groupby("image")[list(measures)].mean().mean()
    rows = [[MEASURES[name].title, f"{x:.{MEASURES[name].digits}f}"] for name, x in means.items()]
    return [Section(fits["variant"].iloc[0], ["measure", "mean"], rows, "")]


def _listed(names: Sequence[str]) -> str:
    """A name that would read as two is quoted."""
    names = [f'"{name}"' if "," in name or " and " in name else name for name in names]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
