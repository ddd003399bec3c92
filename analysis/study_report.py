"""A study as a figure, and as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dpyseg.analysis.study import Study
from dpyseg.analysis.study_summary import MEASURES, outcome_of

STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222 }
body { max-width: 60em; margin: 2em auto; padding: 0 1em }
td, th { padding: .1em .7em } img { max-width: 100% }
"""
#: How each verdict is drawn: its colour, and whether its dot is filled.
LOOKS = {
    "better": ("tab:blue", True),
    "worse": ("tab:orange", True),
    "not told apart": ("0.45", False),
}
ACROSS = 3  # panels


def panels(study: Study, baseline: str | None, measures: Sequence[str] | None) -> list[Any]:
    """Each set of variants that a measure ranks together: the measure, and the ranking."""
    return [
        (measure, group)
        for measure in measures or study.measures
        for _, group in study.ranking(measure, baseline).groupby("against", sort=False)
    ]


def lay_out(figure: Figure, shown: list[Any]) -> list[Axes]:
    down, across = -(-len(shown) // ACROSS), min(len(shown), ACROSS)
    height = 0.95 + 0.24 * max(len(ranking) for _, ranking in shown)
    figure.set_size_inches(max(4.0 * across, 5.5), down * height + 0.4)
    axes = [figure.add_subplot(down, across, number + 1) for number in range(len(shown))]
    keys = [Line2D([], [], label=name, **_look(name)) for name in LOOKS]
    title = "Paired differences, with 95% intervals. Verdicts allow for all comparisons"
    options: dict[str, Any] = {"fontsize": "small", "title_fontsize": "small", "frameon": False}
    figure.legend(handles=keys, loc="outside lower center", ncols=3, title=title, **options)
    return axes


def draw(shown: list[Any], axes: Sequence[Axes]) -> None:
    for (measure, ranking), ax in zip(shown, axes, strict=True):
        against = ranking["against"].iloc[0]
        ax.axvline(0, color="0.2", linewidth=0.8)
        for number, row in enumerate(ranking.itertuples()):
            if row.Index == against:
                ax.plot(0, number, "D", color="0.2", markersize=4)
            else:
                look = _look(outcome_of(row))
                ax.plot([row.low, row.high], [number] * 2, color=look["color"])
                ax.plot(row.difference, number, **look)
        names = [row.Index + row.marks for row in ranking.itertuples()]
        ax.set_yticks(range(len(ranking)), names, parse_math=False)
        ax.set_ylim(len(ranking) - 0.5, -0.5)
        ax.set_title(MEASURES[measure].heading, fontsize="medium")
        ax.set_xlabel(f"Difference from {against}", parse_math=False)
        ax.locator_params(axis="x", nbins=4)
        ax.grid(axis="y", alpha=0.3)


def _look(outcome: str) -> dict[str, Any]:
    colour, filled = LOOKS.get(outcome, LOOKS["not told apart"])
    return {"marker": "o", "color": colour, "markerfacecolor": colour if filled else "white"}


def report(study: Study) -> str:
    picture = ""
    if shown := panels(study, None, None):
        figure, file = Figure(layout="constrained"), io.BytesIO()  # not pyplot's, which keeps it
        draw(shown, lay_out(figure, shown))
        figure.savefig(file, format="png", dpi=110)
        source = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        picture = f'<img src="{source}" alt="The paired differences of the tables below">'
    head = f'<meta charset="utf-8">\n<title>Study</title>\n<style>{STYLE}</style>'
    return f'<!doctype html>\n<html lang="en">\n{head}\n{picture}\n{study._repr_html_()}\n</html>\n'
