"""Tables for a terminal and for Jupyter."""

from collections.abc import Container, Iterable, Mapping, Sequence
from html import escape

from dpyseg.inference.record import Fit


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Container[int]) -> str:
    """The columns whose numbers are in `left` are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{'<' if n in left else '>'}{widths[n]}}" for n, cell in enumerate(line))
        for line in (header, *rows)
    )
    return "\n".join(line.rstrip() for line in lines)


def html_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    notes: Iterable[str] = (),
    align: str = "right",
) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        row = "".join(f'<{tag} style="text-align: {align}">{escape(x)}</{tag}>' for x in cells)
        return f"<tr>{row}</tr>"

    body = "".join(line("td", row) for row in rows)
    footnotes = "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>{footnotes}"


def fit_table(fit: Fit, settings: Mapping[str, str] | None = None) -> str:
    rows = [["ELBO", f"{fit.elbo:.1f} ± {fit.elbo_error:.1f}"]]
    rows += [[name, f"{value:.1f}"] for name, value in fit.terms.items()]
    rows += [[name, text] for name, text in (settings or {}).items()]
    rows += [["steps", str(len(fit.history))], ["converged", "yes" if fit.converged else "no"]]
    return html_table(["Fit", ""], [*rows, ["seconds", f"{fit.seconds:.2f}"]], fit.notes)
