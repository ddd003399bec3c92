"""Whether each failed check of `diagnose` goes with worse segments, and its advice helps."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from pyro import distributions as dist
from shared import bsds_examples, bsds_parser, print_table
from torch import Tensor

import dpyseg
from dpyseg.analysis.findings import Finding
from dpyseg.analysis.metrics import Overlaps
from dpyseg.models import DPY, Borders, Gaussian, Likelihood, Matern
from dpyseg.preprocessing import Colour, Mean

STEP = 4  # the factor by which advice is followed
#: Each declaration, with the options of its fit. All but the first are set wrongly on purpose.
SETTINGS: dict[str, tuple[DPY, dict[str, Any]]] = {
    "default": (DPY(), {}),
    "detail=0.05": (DPY(detail=0.05), {}),
    "detail=8": (DPY(detail=8), {}),
    "truncation=3": (DPY(truncation=3), {}),
    "Borders(-5, 13)": (DPY(borders=Borders(-5.0, 13.0)), {}),
    "Borders(-12, 6)": (DPY(borders=Borders(-12.0, 6.0)), {}),
    "borders=None": (DPY(borders=None), {}),
    "borders=None, detail=0.03": (DPY(borders=None, detail=0.03), {}),
    "borders=None, Matern(0.02)": (DPY(borders=None, kernel=Matern(0.02)), {}),
    "borders=None, steps=2": (DPY(borders=None), {"steps": 2}),
}


class StudentT(Likelihood):
    def priors(self, x: Tensor) -> dict[str, Any]:
        return {
            "loc": dist.Normal(x.mean(0), x.std(0)),
            "scale": dist.LogNormal(x.std(0).log() - 1, 1),
        }

    def density(self, loc: Tensor, scale: Tensor) -> Any:  # type: ignore[override]
        return dist.StudentT(4.0, loc, scale)


def followed(fit: Any, finding: Finding) -> tuple[DPY, dict[str, Any]]:
    """The declaration and options that a finding asks for."""
    model, options = fit.declared, {"steps": fit.options.steps}
    factor = STEP if finding.direction == "raise" else 1 / STEP
    match finding.setting, finding.direction:
        case "steps", _:
            return model, {}
        case "init", _:
            return model, options | {"init": max(fit.restarts, key=lambda each: each.elbo).params}
        case "detail", _:
            return replace(model, detail=model.detail * factor), options
        case "truncation", _:
            return replace(model, truncation=model.truncation * STEP), options
        case "likelihoods", "set" if "Student" not in finding.message:
            return replace(model, likelihoods={"mean_colour": Gaussian("full")}), options
        case "likelihoods", "set":
            return replace(model, likelihoods={"mean_colour": StudentT()}), options
        case "borders", "set":
            return replace(model, borders=Borders()), options
        case "borders", _:
            own, shift = model.borders, Borders().neutral - model.borders.neutral
            moved = replace(own, inside=own.inside + shift, between=own.between + shift)
            return replace(model, borders=moved), options
    raise ValueError(f"no rule follows {finding}")


def measure(fit: Any, people: list[Overlaps]) -> np.ndarray:
    """Covering, VI and the ELBO."""
    covering, _, vi = np.mean([person.agreement(fit.assignments[0]) for person in people], 0)
    return np.array([covering, vi, fit.elbo])


def mean_and_error(rows: list[np.ndarray], images: list[int], column: int, digits: int) -> str:
    """The fits of one image are not independent, so the error is clustered by image."""
    if not rows:
        return "-"
    x = np.array(rows)[:, column]
    error = np.linalg.norm(np.bincount(images, x - x.mean())) / len(x)
    return f"{x.mean():+.{digits}f} ± {error:.{digits}f}"


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--first", type=int, default=0, help="skip this many images first")
    options = parser.parse_args()
    options.every, every = 1, options.every
    scores, passed = defaultdict(list), defaultdict(list)
    #: By check and outcome: the image, and a difference in `measure`.
    found: dict[tuple[str, str], list[tuple[int, np.ndarray]]] = defaultdict(list)
    for number, (path, truths) in enumerate(bsds_examples(options)):
        if number % every != options.first:
            continue
        data = dpyseg.preprocess(path)
        people = [Overlaps.of(data[0].graph.index, truth) for truth in truths]
        fits = {name: dpyseg.fit(model, data, **own) for name, (model, own) in SETTINGS.items()}
        means = dpyseg.preprocess(path, features=[Mean(Colour())])
        fits["Mean(Colour()) alone"] = dpyseg.fit(DPY(), means)
        measured = {name: measure(fit, people) for name, fit in fits.items()}
        average = np.mean([*measured.values()], 0)
        for name, fit in fits.items():
            diagnosis, own = fit.diagnose(), measured[name]
            gains: dict[Any, np.ndarray] = {}
            scores[name].append(own)
            passed[name].append(diagnosis.ok)
            found["any", "ok" if diagnosis.ok else "problem"].append((number, own - average))
            for finding in diagnosis.findings:
                status = "problem" if finding.status == "problem" else "ok"
                found[finding.check, status].append((number, own - average))
            for finding in diagnosis.problems:
                if (advice := (finding.setting, finding.direction)) not in gains:
                    model, given = followed(fit, finding)
                    gains[advice] = measure(dpyseg.fit(model, fit.data, **given), people) - own
                found[finding.check, "followed"].append((number, gains[advice]))
            if gains:
                found["any", "followed"].append((number, next(iter(gains.values()))))

    def cell(check: str, outcome: str, column: int, digits: int) -> str:
        pairs = found[check, outcome]
        return mean_and_error([x for _, x in pairs], [n for n, _ in pairs], column, digits)

    print_table(
        ["Fit", "Covering ↑", "VI ↓", "`ok`"],
        (
            [name, *(f"{x:.2f}" for x in np.mean(own, 0)[:2]), f"{np.mean(passed[name]):.0%}"]
            for name, own in scores.items()
        ),
    )
    checks = ["truncation", "histograms", "sizes", "contours", "values", "convergence"]
    checks += ["restarts", "any"]
    columns = [("ok", 0, 3), ("problem", 0, 3), ("problem", 1, 2)]
    columns += [("followed", 0, 3), ("followed", 1, 2)]
    header = ["Check", "Fits that fail", "Covering if passed", "Covering if failed", "VI if failed"]
    print_table(
        [*header, "Advice: covering", "Advice: VI"],
        ([c, str(len(found[c, "problem"])), *(cell(c, *own) for own in columns)] for c in checks),
    )
    for check in ("convergence", "restarts"):
        print(f"The advice on {check} changes the ELBO by {cell(check, 'followed', 2, 0)}")


if __name__ == "__main__":
    main()
