"""Tables for Jupyter."""

from collections.abc import Iterable, Sequence
from html import escape


def html_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    notes: Iterable[str] = (),
    align: str = "right",
) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return (
            "<tr>"
            + "".join(
                f'<{tag} style="text-align: {align}">{escape(cell)}</{tag}>' for cell in cells
            )
            + "</tr>"
        )

    body = "".join(line("td", row) for row in rows)
    footnotes = "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>{footnotes}"
