"""Checks on a fit. Each problem names the setting to change, and the direction."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dpyseg.analysis.findings import Advice, Diagnosis, Direction, Finding
from dpyseg.analysis.importance import log_importance_weights, pareto_k
from dpyseg.analysis.modes import agreement, alternatives, search_noise
from dpyseg.analysis.predictive import fitted_structure
from dpyseg.analysis.region_checks import region_findings, truncation_finding
from dpyseg.analysis.residuals import count_scatter, replicated, value_statistics
from dpyseg.inference.bounds.elbo import fallback_reasons
from dpyseg.inference.options import Options
from dpyseg.inference.record import Fit
from dpyseg.inference.run import remaining_gain
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.structure import Structure

IMPORTANCE_DRAWS = 200
LEAST_WEIGHT, MOST_WEIGHT = 0.1, 1.5  # of counts, over what their scatter makes them worth
OVERDISPERSED = 2.0  # scatter, over that of replicates
#: How many rows to replicate, and the fewest and most replicates of a table that this may take.
COUNT_ROWS, COUNT_REPLICATES = 2000, (1, 10)
VALUE_ROWS, VALUE_REPLICATES = 20_000, (20, 100)
#: For each of `value_statistics`: the most that it may be, over the median of its replicates, what
#: more means, and what to do to the entry in likelihoods. Real values always have somewhat heavier
#: tails than a Gaussian, and a Student-t does not segment those better.
VALUE_FAULTS: tuple[tuple[str, float, str, Direction, str], ...] = (
    ("variance", 1.5, "scatter too widely", "raise", "Raise the spread of {}."),
    ("kurtosis", 2.5, "have heavier tails", "set", "Set {} to a Student-t."),
    ("shared variance", 1.5, "have correlated columns", "set", 'Set {} to Gaussian("full").'),
)


def diagnose(fit: Fit, modes: Sequence[Fit], seed: int) -> Diagnosis:
    """Check a fit, given its other modes. A fault comes before those that it can cause."""
    structure = fitted_structure(fit)
    findings = [_convergence(fit, structure, seed), terms_finding(fit)]
    if structure.images:
        findings += [truncation_finding(fit), *_histograms(fit, seed)]
        findings += [*region_findings(fit, structure), *_values(fit, seed)]
    else:
        reason = "This needs a model made of dpyseg's parts; look at to_arviz() instead."
        for name in ("truncation", "histograms", "sizes"):
            findings.append(Finding(name, "not checked", reason))
    return Diagnosis((*findings, restarts_finding(fit, modes)), partial(_pareto_k, fit, seed))


def stopping_finding(fit: Fit) -> Finding:
    """Whether the optimiser stopped because it had converged."""
    steps = len(fit.history)
    if fit.converged:
        return Finding("convergence", "ok", f"It converged in {steps} steps.")
    fault = f"It had not converged after {steps} steps, so its ELBO is too low."
    return Finding.problem("convergence", fault, Advice.to("raise", "steps"))


def _convergence(fit: Fit, structure: Structure, seed: int) -> Finding:
    finding, steps, options = partial(Finding, "convergence"), len(fit.history), fit.options
    if fit.converged and fallback_reasons(structure, fit.guide):
        message = f"The ELBO was level after {steps} steps, but short steps look level too."
        return finding("not checked", f"{message} Raise steps, and compare.", "steps", "raise")
    # With the default optimiser and tolerance, further steps gain nothing worth their time.
    usual = options.tolerance <= Options.tolerance and not (options.optim or options.loss)
    if usual or not fit.converged:
        return stopping_finding(fit)
    with isolated(seed):
        gain = remaining_gain(fit.model, fit.guide, fit.data)
    if gain > 3 + 0.02 * fit.data.size:
        fault = f"Ten more steps gain {gain:.0f} nats."
        return Finding.problem("convergence", fault, Advice.to("lower", "tolerance"))
    message = f"It converged in {steps} steps, and ten more change the ELBO by {gain:+.1f}."
    return finding("ok", message)


def terms_finding(fit: Fit) -> Finding:
    parts = ", ".join(f"{name} {value:.1f}" for name, value in fit.terms.items())
    parts = parts or "a stock ELBO does not split it"
    return Finding("terms", "note", f"The ELBO is {fit.elbo:.1f}: {parts}.")


def restarts_finding(fit: Fit, modes: Sequence[Fit]) -> Finding:
    """Starts that merely disagree are no fault: they do not go with worse segments."""
    finding = partial(Finding, "restarts")
    if not fit.other_starts:
        return finding("note", "There was one start. Another seed may find a better mode.")
    if modes and (lead := modes[0].elbo - fit.elbo) > search_noise(fit):
        advice = Advice.to("set", "init", " to the params of the best of fit.restarts")
        return Finding.problem("restarts", f"Another start ends {lead:.0f} nats higher.", advice)
    close = alternatives(fit, modes)
    if rivals := [each for each in modes if each.elbo > fit.elbo or each in close]:
        least = min(agreement(fit, each) for each in rivals)
        message = f"Another segmentation is as good, at an adjusted Rand index of {least:.2f}."
        return finding("note", f"{message} It is among fit.restarts.")
    return finding("ok", "No start ends in another segmentation that is as good.")


def _histograms(fit: Fit, seed: int) -> list[Finding]:
    """How much more the counts scatter in their classes than replicates, against their weight."""
    scatter, count = {}, int(np.clip(COUNT_ROWS // fit.data.size, *COUNT_REPLICATES))
    for name, draws in replicated(fit, "counts", count, seed).items():
        tables = [table for images in draws for table in images]
        observed = np.array([count_scatter(table, table.observed) for table in tables])
        drawn = max(sum(count_scatter(table, table.replicate) for table in tables), 1e-9)
        scatter[name] = observed.sum() / drawn, observed @ [t.weight for t in tables] / drawn
    if not scatter:
        return []
    name = max(scatter, key=lambda name: scatter[name][1])
    spread, weight = scatter[name]
    message = f"The {name} counts scatter {spread:.1f} times as much as the model's replicates"
    if weight > MOST_WEIGHT:
        fault = f"{message}, so they weigh {weight:.1f} times too much, or a segment is missing."
        advice = Advice.to("lower", "detail", ", or their entry in feature_weights")
        return [Finding.problem("histograms", fault, advice)]
    if weight < LEAST_WEIGHT and spread > OVERDISPERSED:
        fault = f"{message}, but no counts weigh over {weight:.0%} of what they are worth."
        return [Finding.problem("histograms", fault, Advice.to("raise", "detail"))]
    return [Finding("histograms", "ok", f"{message}, which their weight allows for.")]


def _values(fit: Fit, seed: int) -> list[Finding]:
    """Whether the values lie about their classes' means as replicates do."""
    count = int(np.clip(VALUE_ROWS // fit.data.size, *VALUE_REPLICATES))
    # A given variance sets a scale of distance. To describe such values better spoils the segments.
    tables = {
        name: draws
        for name, draws in replicated(fit, "values", count, seed).items()
        if getattr(draws[0][0].likelihood, "variance", None) is None
    }
    faults = []
    for name, draws in tables.items():
        observed = np.array([value_statistics(own, [t.observed for t in own]) for own in draws])
        drawn = np.array([value_statistics(own, [t.replicate for t in own]) for own in draws])
        found = np.median(observed, 0)
        ratios, clear = found / np.median(drawn, 0).clip(min=1e-12), found > drawn.max(0)
        for ratio, beyond, row in zip(ratios, clear, VALUE_FAULTS, strict=True):
            statistic, limit, fault, direction, remedy = row
            if beyond and ratio > limit:
                measure = f"{ratio:.1f} times the {statistic} of the model's replicates"
                fault = f"Within classes the {name} values {fault}: {measure}."
                advice = Advice("likelihoods", direction, remedy.format(f"likelihoods[{name!r}]"))
                faults.append(Finding.problem("values", fault, advice))
    if faults:
        return [replace(faults[0], message=" ".join(each.message for each in faults))]
    message = "The values have no more scatter, tails or correlation than the model's replicates."
    return [Finding("values", "ok", message)] if tables else []


def _pareto_k(fit: Fit, seed: int) -> float | None:
    weights = log_importance_weights(fit, IMPORTANCE_DRAWS, seed)
    return None if weights is None else pareto_k(weights)
