"""Checks on a fit, each answered in a plain sentence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from dpyseg.analysis.importance import log_importance_weights, pareto_k
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.analysis.predictive import fitted_structure, has_label_terms, replays
from dpyseg.analysis.residuals import count_scatter, replicated, value_statistics
from dpyseg.analysis.tables import html_table
from dpyseg.inference.bounds.elbo import fallback_reasons
from dpyseg.inference.record import Fit
from dpyseg.inference.run import remaining_gain
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.structure import Structure

DRAWS = 200
MOST_TAIL_MASS = 0.01
LEAST_AGREEMENT = 0.8  # adjusted Rand index
MOST_OVERWEIGHT = 1.5
COUNT_REPLICATES, VALUE_REPLICATES = 10, 100
MOST_EXCESS = 1.5  # of a statistic of the values, over the median of its replicates
#: For each of `value_statistics`, what an excess means and what to try.
VALUE_FAULTS = (
    ("variance", "scatter too widely", "Raise truncation, or allow the likelihood more spread."),
    ("kurtosis", "have heavier tails", "Try a Student-t likelihood, or raise truncation."),
    ("shared variance", "have correlated columns", 'Try Gaussian("full").'),
)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with a sentence that explains it."""

    check: str
    status: Literal["ok", "problem", "not checked", "note"]
    message: str


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The findings of `Fit.diagnose`. Index it by the name of a check."""

    findings: tuple[Finding, ...]
    #: A verdict on importance sampling only. It has no part in `ok`.
    importance: Finding
    pareto_k: float | None

    @property
    def ok(self) -> bool:
        """Whether every check was made and passed."""
        return all(finding.status in ("ok", "note") for finding in self.findings)

    def __getitem__(self, check: str) -> Finding:
        return {finding.check: finding for finding in (*self.findings, self.importance)}[check]

    def __repr__(self) -> str:
        lines = [f"[{f.status}] {f.check}: {f.message}" for f in self.findings]
        return "\n".join([*lines, "", f"Apart from these: {self.importance.message}"])

    def _repr_html_(self) -> str:
        rows = ([f.check, f.status, f.message] for f in self.findings)
        notes = [f"Apart from these: {self.importance.message}"]
        return html_table(["Check", "Status", "Finding"], rows, notes, "left")


def diagnose(restarts: Sequence[Fit], seed: int) -> Diagnosis:
    """Check the first of a fit's restarts."""
    fit, structure = restarts[0], fitted_structure(restarts[0])
    findings = [_convergence(fit, structure, seed), terms_finding(fit), _restarts(restarts)]
    if structure.images:
        findings.append(_truncation(fit))
        findings += [*_histograms(fit, seed), *_values(fit, seed), _sizes(fit, structure, seed)]
    else:
        reason = "This needs a model made of dpyseg's parts; look at to_arviz() instead."
        for name in ("truncation", "histograms", "sizes"):
            findings.append(Finding(name, "not checked", reason))
    weights = log_importance_weights(fit, DRAWS, seed)
    shape = None if weights is None else pareto_k(weights)
    return Diagnosis(tuple(findings), _importance(shape), shape)


def stopping_finding(fit: Fit) -> Finding:
    """Whether the optimiser stopped because it had converged."""
    steps = len(fit.history)
    if fit.converged:
        return Finding("convergence", "ok", f"It converged in {steps} steps.")
    message = f"It had not converged after {steps} steps. Raise steps."
    return Finding("convergence", "problem", message)


def _convergence(fit: Fit, structure: Structure, seed: int) -> Finding:
    finding, steps = partial(Finding, "convergence"), len(fit.history)
    if not fit.converged:
        return stopping_finding(fit)
    if fallback_reasons(structure, fit.guide):
        message = f"The ELBO was level after {steps} steps, but short steps look level too."
        return finding("not checked", f"{message} Refit with more steps and compare.")
    with isolated(seed):
        gain = remaining_gain(fit.model, fit.guide, fit.data)
    if gain > 3 + 0.02 * fit.data.size:
        return finding("problem", f"Ten more steps gain {gain:.0f} nats. Lower tolerance.")
    message = f"It converged in {steps} steps, and ten more change the ELBO by {gain:+.1f}."
    return finding("ok", message)


def terms_finding(fit: Fit) -> Finding:
    parts = ", ".join(f"{name} {value:.1f}" for name, value in fit.terms.items())
    parts = parts or "a stock ELBO does not split it"
    return Finding("terms", "note", f"The ELBO is {fit.elbo:.1f}: {parts}.")


def _restarts(restarts: Sequence[Fit]) -> Finding:
    finding, fit = partial(Finding, "restarts"), restarts[0]
    if len(restarts) == 1 or not fit.responsibilities:
        message = "There was one start, so another mode may be better."
        return finding("not checked", f"{message} Fit with other seeds or init, and compare.")
    margin, lead = 5 + 0.03 * fit.data.size, max(each.elbo for each in restarts) - fit.elbo
    if lead > margin:
        message = f"A start that was dropped ends {lead:.0f} nats higher."
        return finding("problem", f"{message} Take it from fit.restarts.")
    rivals = [each for each in restarts[1:] if each.elbo > fit.elbo - margin]
    if not rivals:
        return finding("ok", f"Every other start ends more than {margin:.0f} nats lower.")
    least = min(
        adjusted_rand(mine.argmax(1), theirs.argmax(1))
        for each in rivals
        for mine, theirs in zip(fit.class_probs(), each.class_probs(), strict=True)
    )
    message = f"The starts within {margin:.0f} nats agree to an adjusted Rand index of {least:.2f}."
    if least < LEAST_AGREEMENT:
        return finding("problem", f"{message} Do not trust one mode: look at fit.restarts.")
    return finding("ok", message)


def _truncation(fit: Fit) -> Finding:
    """The last class takes all that the others leave, so it should hold next to nothing."""
    tables = {"truncation": ("region", fit.responsibilities)}
    if fit.category_probs:
        tables["category_truncation"] = ("category", [np.concatenate(fit.class_probs())])
    masses = []
    for setting, (kind, probs) in tables.items():
        mass = max(own[:, -1].mean() for own in probs)
        masses.append(f"the last {kind} holds {mass:.1%} of the superpixels")
        if mass > MOST_TAIL_MASS:
            return Finding("truncation", "problem", f"{masses[-1].capitalize()}. Raise {setting}.")
    return Finding("truncation", "ok", f"There is room left: {', and '.join(masses)}.")


def _histograms(fit: Fit, seed: int) -> list[Finding]:
    """How much more the counts scatter in their classes than replicates, against their weight."""
    scatter = {}
    for name, draws in replicated(fit, "counts", COUNT_REPLICATES, seed).items():
        tables = [table for images in draws for table in images]
        observed = np.array([count_scatter(table, table.observed) for table in tables])
        drawn = sum(count_scatter(table, table.replicate) for table in tables)
        scatter[name] = np.array([observed.sum(), observed @ [t.weight for t in tables], drawn])
    if not scatter:
        return []
    name = max(scatter, key=lambda name: scatter[name][1] / max(scatter[name][2], 1e-9))
    spread, overweight = scatter[name][:2] / max(scatter[name][2], 1e-9)
    message = f"The {name} counts scatter {spread:.1f} times as much as the model's replicates"
    if overweight > MOST_OVERWEIGHT:
        message += f", so they weigh {overweight:.1f} times too much, or a segment is missing."
        advice = "Lower detail or their entry in feature_weights, or raise truncation."
        return [Finding("histograms", "problem", f"{message} {advice}")]
    return [Finding("histograms", "ok", f"{message}, which their weight allows for.")]


def _values(fit: Fit, seed: int) -> list[Finding]:
    """Whether the values lie about their classes' means as replicates do."""
    tables, faults = replicated(fit, "values", VALUE_REPLICATES, seed), []
    for name, draws in tables.items():
        observed = np.array([value_statistics(own, [t.observed for t in own]) for own in draws])
        drawn = np.array([value_statistics(own, [t.replicate for t in own]) for own in draws])
        found = np.median(observed, 0)
        ratios, clear = found / np.median(drawn, 0).clip(min=1e-12), found > drawn.max(0)
        for ratio, beyond, (statistic, fault, advice) in zip(
            ratios, clear, VALUE_FAULTS, strict=True
        ):
            if beyond and ratio > MOST_EXCESS:
                measure = f"{ratio:.1f} times the {statistic} of the model's replicates"
                faults.append(f"Within classes the {name} values {fault}: {measure}. {advice}")
    if faults:
        return [Finding("values", "problem", " ".join(faults))]
    message = "The values have no more scatter, tails or correlation than the model's replicates."
    return [Finding("values", "ok", message)] if tables else []


def _sizes(fit: Fit, structure: Structure, seed: int) -> Finding:
    """Draw partitions anew from the posterior's sticks, and compare their largest regions."""
    if any(map(has_label_terms, structure.images)):
        return Finding("sizes", "not checked", "Partitions cannot be drawn under terms on labels.")
    sticks = [image.sticks.name for image in structure.images if image.sticks]

    def largest(labellings: Iterator[np.ndarray]) -> float:
        return float(np.mean([np.bincount(labels).max() / len(labels) for labels in labellings]))

    found = largest(probs.argmax(1) for probs in fit.responsibilities)
    drawn = [
        largest(each.sites[image.labels.name].value.cpu().numpy() for image in structure.images)
        for each in replays(fit, DRAWS, seed, keep=(*sticks, *structure.hyperparameters))
    ]
    low, high = np.quantile(drawn, [0.005, 0.995])
    message = f"The largest region has {found:.0%} of the superpixels; "
    message += f"99% of replicates have {low:.0%} to {high:.0%}."
    if low - 1e-9 <= found <= high + 1e-9:
        return Finding("sizes", "ok", message)
    advice = "Try a kernel with another reach, or other sticks."
    return Finding("sizes", "problem", f"{message} {advice}")


def _importance(shape: float | None) -> Finding:
    finding = partial(Finding, "importance")
    if shape is None:
        return finding("not checked", "Pareto k needs a guide that draws every site.")
    if shape <= 0.7:
        return finding("ok", f"Pareto k is {shape:.2f}, so the guide's draws can be reweighted.")
    message = f"Pareto k is {shape:.2f}, so use the guide's draws as they are, and unweighted."
    return finding("problem", f"{message} This is usual, and says nothing against the segments.")
