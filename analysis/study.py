"""The table of a study, and the paired differences that follow from it."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpyseg.analysis.footing import Caveats, marks, sticks_differ
from dpyseg.analysis.paired import Estimate, verdicts
from dpyseg.analysis.spreadsheets import as_csv
from dpyseg.analysis.study_summary import MEASURES, Summary

KEYS = ["variant", "image", "seed"]
#: The columns of `Study.fits`, with their types.
COLUMNS: dict[str, Any] = {"variant": "str", "image": "str", "seed": "int64"}
COLUMNS |= dict.fromkeys(["elbo", "elbo_error", "held_out", "covering", "pri", "vi"], "float64")
COLUMNS |= dict.fromkeys(["regions", "segments", "steps"], "Int64")
COLUMNS |= {"seconds": "float64", "converged": "boolean", "elbo_group": "str"}
COLUMNS |= dict.fromkeys(Caveats._fields, "boolean")
COLUMNS |= {"sticks": "str", "slack": "float64", "notes": "str", "error": "str"}
PAIRS = ["measure", "first", "second", "difference", "error", "low", "high", "wins", "images"]
PAIRS += ["slack", "p", "verdict"]
MOST_FAILURES = 5  # causes that a summary lists


class Study:
    """The fits of several variants to many images. Print it for a summary.

    Parameters
    ----------
    fits
        A table with a row for each fit, such as some of the rows of another study.
    notes
        Lines for the end of the summary.

    Examples
    --------
    >>> import dpyseg, pandas as pd
    >>> fits = pd.DataFrame({"variant": [*"aaabbb"], "image": [*"xyzxyz"], "seed": 0})
    >>> fits["covering"] = [0.6, 0.7, 0.5, 0.5, 0.7, 0.6]
    >>> dpyseg.Study(fits).differences["verdict"].tolist()
    ['within the noise']
    """

    def __init__(self, fits: pd.DataFrame, notes: Iterable[str] = ()) -> None:
        if missing := [key for key in KEYS if key not in fits]:
            raise ValueError(f"the table of a study needs the column {missing[0]!r}")
        if fits.empty or fits[KEYS].isna().any(axis=None) or fits.duplicated(KEYS).any():
            raise ValueError("the table of a study needs one row for each variant, image and seed")
        columns = [*COLUMNS, *(name for name in fits if name not in COLUMNS)]
        #: A row for each fit.
        self.fits = fits.reindex(columns=columns).astype(COLUMNS).reset_index(drop=True)
        self.notes = list(notes)

    @classmethod
    def read_csv(cls, path: str | os.PathLike) -> Study:
        """Open what `to_csv` wrote, or the ``fits.csv`` of an output folder."""
        missing: dict[str, Any] = {"keep_default_na": False, "na_values": [""]}
        table = pd.read_csv(path, dtype=COLUMNS, **missing)
        table = table.drop(columns="checksum", errors="ignore")
        for name in table.select_dtypes("str"):
            table[name] = table[name].str.removeprefix("'")
        return cls(table)

    def to_csv(self, path: str | os.PathLike) -> None:
        """Write `fits`. Text that a spreadsheet would run as a formula gets an apostrophe."""
        Path(path).write_bytes(as_csv(self.fits))

    def select(self, *variants: str) -> Study:
        """The study of some of the variants."""
        for name in variants:
            self._check_variant(name)
        return Study(self.fits[self.fits["variant"].isin(variants)])

    @property
    def variants(self) -> list[str]:
        """Their names, in the order given."""
        return self.fits["variant"].unique().tolist()

    @property
    def measures(self) -> list[str]:
        """Those of "elbo", "held_out", "covering", "pri" and "vi" that were measured."""
        return [name for name in MEASURES if self.fits[name].notna().any()]

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row for each measure and each pair of variants that it can compare.

        ``difference`` is the first less the second: a mean over images, of means over the seeds
        that both have. ``error`` is its standard error, and ``low`` and ``high`` bound its 95%
        interval. ``wins`` is the share of the ``images`` on which the first is better, a draw
        counting half. ``slack`` is the most that a bias of the ELBOs could account for, and ``p``
        allows for it, and for all the rows by Holm's method.
        """
        found = [each for measure in self.measures for each in self._pairs(measure)]
        rows = [row for row, _ in found]
        adjusted, doubts = verdicts([own for _, own in found], [row["slack"] for row in rows])
        for row, p, doubt in zip(rows, adjusted, doubts, strict=True):
            ahead = "first" if MEASURES[row["measure"]].sign * row["difference"] > 0 else "second"
            row |= {"p": p, "verdict": doubt or f"{row[ahead]} wins"}
        return pd.DataFrame(rows, columns=PAIRS)

    def _pairs(self, measure: str) -> Iterator[tuple[dict[str, Any], Estimate]]:
        scores, errors, slacks, sticks = map(
            self._grids, (measure, "elbo_error", "slack", "sticks")
        )
        for first, second in (p for group in self.groups(measure) for p in combinations(group, 2)):
            gaps = scores[first] - scores[second]
            if not (known := np.isfinite(gaps)).any():
                continue
            least_error = slack = 0.0
            if measure == "elbo":  # however alike the fits are, each ELBO is only an estimate
                drawn = np.hypot(errors[first], errors[second])[known]
                least_error = float(np.nansum(drawn**2) ** 0.5 / known.sum())
                bounds = np.nan_to_num(np.fmax(slacks[first], slacks[second]))
                slack = float((bounds * sticks_differ(sticks[first], sticks[second]))[known].mean())
            own = Estimate.of(gaps, least_error)
            by_image = MEASURES[measure].sign * np.nanmean(gaps[known.any(1)], 1)
            row = {"measure": measure, "first": first, "second": second, "difference": own.mean}
            row |= {"error": own.error, "low": own.mean - own.margin, "high": own.mean + own.margin}
            row |= {"wins": float(np.sign(by_image).mean() + 1) / 2, "images": len(by_image)}
            yield row | {"slack": slack}, own

    def groups(self, measure: str) -> list[list[str]]:
        """The sets of variants that a measure can rank. Only the ELBO has more than one."""
        if measure not in self.measures:
            raise ValueError(f"this study has the measures {self.measures}, not {measure!r}")
        measured = self.fits.dropna(subset=measure).drop_duplicates("variant")
        labels = measured["elbo_group"].fillna("") if measure == "elbo" else lambda _: ""
        order = self.variants.index
        found = [sorted(x, key=order) for _, x in measured.groupby(labels)["variant"]]
        return sorted(found, key=lambda group: order(group[0]))

    def ranking(self, measure: str = "elbo", baseline: str | None = None) -> pd.DataFrame:
        """The variants from the best down, each set against the best, or against a `baseline`.

        It is indexed by variant, and has the columns of `differences`, with the variant first
        and the one ``against`` which it is set second. ELBOs that do not compare are in separate
        runs of rows, each with its own best. A variant that compares with no other has no row.
        """
        if baseline is not None:
            self._check_variant(baseline)
        groups, sign = self.groups(measure), MEASURES[measure].sign
        pairs = self.differences[self.differences["measure"] == measure]
        turned = pairs.assign(first=pairs["second"], second=pairs["first"], wins=1 - pairs["wins"])
        turned = turned.assign(difference=-pairs["difference"], low=-pairs["high"])
        both = pd.concat([pairs, turned.assign(high=-pairs["low"])])
        # With no fit missing, this is the order of the means. Otherwise those are of other images.
        lead = sign * both.groupby("first")["difference"].sum()
        by_pair = both.set_index(["first", "second"]).drop(columns="measure").to_dict("index")
        means = self.fits.groupby(["variant", "image"])[measure].mean().groupby("variant").mean()
        rows = []
        for group in groups:
            ranked = sorted((name for name in group if name in lead), key=lambda x: -lead[x])
            for name in ranked:
                against = baseline if baseline in ranked else ranked[0]
                row = {"variant": name, "marks": self.marks(name, measure), "mean": means[name]}
                row |= {"against": against, "verdict": "baseline" if name == baseline else "first"}
                if name != against:
                    row |= by_pair.get((name, against), {"verdict": "no fits in common"})
                rows.append(row)
        columns = ["variant", "marks", "mean", "against", *PAIRS[3:]]
        return pd.DataFrame(rows, columns=columns).set_index("variant")

    def marks(self, variant: str, measure: str) -> str:
        """The signs that `dpyseg.compare` would put after its name. Truth needs none."""
        own = self.fits[self.fits["variant"] == variant]
        caveats = Caveats(*(bool(own[name].any()) for name in Caveats._fields))
        if measure not in ("elbo", "held_out"):
            return ""
        seen = caveats.reads_contours or (caveats.observes_borders and measure == "held_out")
        shifted = caveats.unnormalised and measure == "elbo"
        return marks(seen, caveats.reads_values, shifted, converged=True)

    def failures(self) -> list[str]:
        """Lines that say how many fits failed and why. There are none if no fit did."""
        failed = self.fits.dropna(subset="error")
        lines = [f"{len(failed)} of {len(self.fits)} fits failed:"] if len(failed) else []
        for cause, rows in list(failed.groupby("error", sort=False))[:MOST_FAILURES]:
            variant, image, seed = rows[KEYS].iloc[0]
            more = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
            lines.append(f"  {variant} on {image} with seed {seed}{more}: {cause}")
        others = failed["error"].nunique() > MOST_FAILURES
        return lines + ["  the error column has the other causes"] * others

    def summary(self, baseline: str | None = None) -> Summary:
        """The `ranking` by each measure, with what it shows in words, to print or display."""
        rankings = {measure: self.ranking(measure, baseline) for measure in self.measures}
        return Summary.of(self.fits, rankings, [*self.notes, *self.failures()])

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _check_variant(self, name: str) -> None:
        if name not in self.variants:
            raise ValueError(f"this study has the variants {self.variants}, not {name!r}")

    def _grids(self, column: str) -> dict[str, np.ndarray]:
        """For each variant, (images, seeds), with NaN where there is no result."""
        codes, labels = zip(*(pd.factorize(self.fits[key]) for key in KEYS), strict=True)
        values = self.fits[column].to_numpy()
        grid = np.full([*map(len, labels)], np.nan, values.dtype)
        grid[codes] = values
        return dict(zip(labels[0], grid, strict=True))
