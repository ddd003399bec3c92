"""A study's output folder: each fit as soon as it has finished, and at the end the table.

A fit's file is named by a hash of everything that the fit depends on. So a run finds only the fits
that it would make itself, and the table is always put together from those.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dpyseg.analysis.spreadsheets import as_csv
from dpyseg.analysis.study import Study
from dpyseg.analysis.study_report import report
from dpyseg.api.files.folder import REPORT, ResultFolder, open_folder
from dpyseg.api.files.seals import is_sealed
from dpyseg.api.files.writing import check_writable, say

FITS, DIFFERENCES = "fits.csv", "differences.csv"
RESULTS = (FITS, DIFFERENCES, REPORT)


@contextmanager
def open_study(out: Path) -> Iterator[StudyFolder]:
    with open_folder(out, "study", say) as folder:
        folder.check_free({}, (), *RESULTS)
        check_writable(out / "cache")
        yield StudyFolder(folder)


class StudyFolder:
    def __init__(self, folder: ResultFolder) -> None:
        self._folder = folder

    def begin(self, request: str, description: Mapping[str, Any]) -> None:
        """Remove the table of any other request, which this one's summary would not describe."""
        if self._folder.summary.get("request") != request:
            self._folder.remove(*RESULTS)
        self._folder.describe(request=request, **description)

    def recall(self, key: str) -> dict[str, Any] | None:
        """A finished fit, unless its file is missing or has been changed."""
        role = _role(key)
        with suppress(OSError):
            if is_sealed(path := self._folder.out / role, role):
                return json.loads(path.read_bytes())["fit"]
        return None

    def keep(self, key: str, record: Mapping[str, Any]) -> None:
        with suppress(ValueError):  # a file that the user has changed stays, and is never read
            self._folder.write(_role(key), json.dumps({"fit": record}, indent=2).encode())

    def finish(self, study: Study) -> None:
        """Write the `RESULTS`."""
        for role, table in ((FITS, study.fits), (DIFFERENCES, study.differences)):
            if len(table):
                self._folder.write(role, as_csv(table, for_sealing=True))
        self._folder.write(REPORT, report(study).encode(errors="backslashreplace"))


def _role(key: str) -> str:
    return f"cache/fits/{key}.json"
