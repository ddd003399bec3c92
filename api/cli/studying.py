"""What `dpyseg study` does."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpyseg.api.cli.commands import SUPERPIXELS, model_in
from dpyseg.api.files.folder import REPORT
from dpyseg.api.files.study_folder import FITS
from dpyseg.api.study.run import MOST_JOBS, study
from dpyseg.api.study.variants import BUILT_IN, Variant, with_settings
from dpyseg.api.workers import default_jobs
from dpyseg.inference.record import FitWarning


def study_files(
    inputs: Sequence[Path],
    out: Path,
    models: Sequence[str],
    baseline: str | None,
    detail: float | None,
    no_borders: bool,
    truth: Path | None,
    superpixels: str,
    jobs: int | None,
    **options: Any,
) -> int:
    settings: dict[str, Any] = {"borders": None} if no_borders else {}
    settings |= {} if detail is None else {"detail": detail}
    variants: dict[str, Variant] = {}
    for name, variant in map(_named, models):
        if name in variants:
            raise ValueError(f"two variants are called {name}: name one, as in other=model.npz")
        variants[name] = with_settings(variant, **settings)
    if baseline is not None and baseline not in variants:
        raise ValueError(f"the baseline must be one of {', '.join(variants)}, not {baseline}")
    options |= {"truths": truth, "superpixels": SUPERPIXELS[superpixels]()}
    options["jobs"] = default_jobs(10**6, MOST_JOBS) if jobs is None else jobs
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # the summary lists them
        result = study(variants, inputs, out=out, progress=True, **options)
    print(result.summary(baseline))
    print(f"\nEach fit is a row of {out / FITS}, and {out / REPORT} has a plot.")
    return int(bool(result.failures()))


def _named(text: str) -> tuple[str, Variant]:
    """A built-in variant or a saved model, perhaps after a name and "="."""
    name, _, source = text.partition("=")
    if not source or Path(text).exists():
        name, source = "", text
    if source in BUILT_IN:
        return name or source, BUILT_IN[source]
    if not Path(source).exists():
        raise ValueError(f"{source} is neither a saved model nor one of {', '.join(BUILT_IN)}")
    return name or Path(source).stem, Variant(model_in(Path(source)))
