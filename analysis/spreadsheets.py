"""CSV files that pandas and spreadsheets both read as they were meant."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


#: What a spreadsheet would take for a formula. Text that begins with the guard is guarded too.
_FORMULA = re.compile(r"^(?=\s*[=+\-@'＝＋－＠]|[\t\r])")


def as_csv(table: pd.DataFrame, for_sealing: bool = False) -> bytes:
    """Any text that a spreadsheet would run, in a cell or in the header, gets an apostrophe.

    A table `for_sealing` gets an empty `checksum` column, whose last cell takes the seal when an
    output folder writes the file. It needs at least one row.
    """
    import pandas as pd  # here, so that `segment` starts without it

    table = table.copy()
    for place, kind in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(kind):
            table.isetitem(place, table.iloc[:, place].map(_guarded))
    if for_sealing:  # beside any column that a user has given the same name
        table.insert(table.shape[1], "checksum", "", allow_duplicates=True)
    text = table.rename(columns=_guarded).to_csv(index=False, lineterminator="\r\n")
    return text.encode(errors="backslashreplace")


def _guarded(cell: Any) -> Any:
    return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell
