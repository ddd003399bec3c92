"""How counts and values lie about their classes, for comparison with the model's replicates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dpyseg.analysis.predictive import (
    batched_replays,
    fitted_structure,
    given_totals,
    measured_sites,
    visible_rows,
)
from dpyseg.inference.draws import sample_latents
from dpyseg.inference.record import Fit
from dpyseg.models.isolation import isolated
from dpyseg.models.likelihoods.base import Likelihood


@dataclass(frozen=True, eq=False)
class Replicated:
    """The visible rows of one image's table, at one draw from the posterior."""

    observed: Tensor  #: (N, D)
    replicate: Tensor  #: (N, D)
    classes: Tensor  #: (N,)
    likelihood: Likelihood
    weight: float
    exposure: Tensor | None  #: (N,), to which counts are proportional. None for their own totals.

    def class_sums(self, rows: Tensor) -> Tensor:
        """For each of the (N, D) rows, the sum over its class."""
        sums = rows.new_zeros(int(self.classes.max()) + 1, rows.shape[1])
        return sums.index_add_(0, self.classes, rows)[self.classes]

    def class_means(self, rows: Tensor) -> Tensor:
        return self.class_sums(rows) / self.class_sums(torch.ones_like(rows[:, :1]))


def replicated(fit: Fit, kind: str, count: int, seed: int) -> dict[str, list[list[Replicated]]]:
    """For each name of "counts" or "values" that the model observes: by draw, then by image."""
    if not getattr(fit.data[0], kind):
        return {}
    found: dict[str, list[list[Replicated]]] = defaultdict(lambda: [[] for _ in range(count)])
    structure, start = fitted_structure(fit), 0
    with isolated(seed), torch.no_grad():
        latents = sample_latents(fit.model, fit.guide, fit.data, structure, count)
        for batch in batched_replays(fit, structure, latents, count):
            for image, scene in zip(structure.images, fit.data, strict=True):
                rows, labels = torch.from_numpy(visible_rows(scene)), batch.value(image.labels)
                sites = measured_sites(structure, image)
                for name, table in batch.tables(image).items():
                    if scene.kind_of(name) != kind or not rows.any():
                        continue
                    own = table.density
                    areas = own.measurement.areas ** getattr(own.likelihood, "per_area", False)
                    exposure = None if given_totals(sites[name]) else areas[rows]
                    drawn = table.replicate(labels)[:, rows], table.classes(labels)[:, rows]
                    for number, (new, classes) in enumerate(zip(*drawn, strict=True), start):
                        one = Replicated(
                            table.observed[rows], new, classes, own.likelihood, own.weight, exposure
                        )
                        found[name][number].append(one)
            start += batch.count
    return dict(found)


def count_scatter(table: Replicated, counts: Tensor) -> float:
    """Pearson's chi-squared of (N, V) counts about the rates of their classes."""
    exposure = (counts.sum(1) if table.exposure is None else table.exposure)[:, None]
    expected = exposure * table.class_sums(counts) / table.class_sums(exposure).clamp(min=1)
    return float(((counts - expected).square() / expected.clamp(min=1e-9)).sum())


def value_statistics(tables: Sequence[Replicated], values: Sequence[Tensor]) -> list[float]:
    """Of each image's (N, D) values about their classes' means, whatever the columns' units are:

    their variance as a share of the data's, their kurtosis, and the largest eigenvalue of their
    correlation matrix. A column that the data holds constant has no part in these.
    """
    spread = torch.cat([table.observed for table in tables]).double().std(0, correction=0)
    residuals, scores = [], []
    for table, x in zip(tables, values, strict=True):
        rows = (x.double() / spread)[:, spread > 0]
        residuals.append(own := rows - table.class_means(rows))
        scores.append(own * table.class_means(own.square()).clamp(min=1e-18).rsqrt())
    standard = torch.cat(scores)
    if not standard.any():
        return [0.0, 0.0, 0.0]
    kurtosis = standard.pow(4).mean() / standard.square().mean().square()
    unit = standard / standard.norm(dim=0).clamp(min=1e-9)
    shared = torch.linalg.matrix_norm(unit, 2).square()
    return [float(torch.cat(residuals).square().mean()), float(kurtosis), float(shared)]
