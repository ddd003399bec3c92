"""What `dpyseg export` does."""

import warnings
from pathlib import Path
from typing import Any

from dpyseg.api.export.run import export
from dpyseg.api.files.writing import say


def export_files(folder: Path, out: Path, **options: Any) -> int:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        paths = export(folder, out, progress=True, **options)
    for warning in caught:
        say(str(warning.message))
    print(f"Exported {folder} to {', '.join(map(str, paths))}")
    return 0
