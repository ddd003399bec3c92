"""Terms on the labels themselves: what is known of single superpixels, and costs between them.

Each is a `pyro.factor` that is not normalised. `KnownLabels` and `Potts` are never above 1, so the
ELBO is still a lower bound on the evidence of the normalised model, though a looser one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.checks import check_count, check_positive, make_plain
from dpyseg.preprocessing.data import Scene

IMPOSSIBLE = -1e4  # a log factor that rules a label out, and that float32 can still add to


@dataclass(frozen=True)
class LabelTerm:
    """Subclass this and write `potentials`, `cut_costs` or both."""

    #: The number of the one image that it applies to. None applies it to every image.
    image: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        make_plain(self)
        if self.image is not None:
            check_count("image", self.image, 10**9, least=0)

    def potentials(self, scene: Scene) -> Any:
        """(N, T or fewer): the log factor on each label of each superpixel. Later labels get 0."""

    def cut_costs(self, scene: Scene) -> Any:
        """(E,): for each of `scene.graph.edges`, the nats that it costs to label its ends apart."""

    def table(self, scene: Scene, size: int) -> Tensor | None:
        """`potentials`, checked and padded to (N, size)."""
        if (given := self.potentials(scene)) is None:
            return None
        table = torch.as_tensor(given, device=scene.device).float()
        if table.ndim != 2 or len(table) != len(scene) or table.shape[1] > size:
            raise ValueError(
                f"{type(self).__name__} needs a row for each of {len(scene)} superpixels and at "
                f"most {size} columns (the truncation), not shape {tuple(table.shape)}"
            )
        if not (table < torch.inf).all():
            raise ValueError(f"{type(self).__name__} has NaN or infinite potentials")
        if 1 < table.shape[1] < size and (table.logsumexp(1).abs() < 1e-3).all():
            raise ValueError(
                f"{type(self).__name__} has log probabilities of {table.shape[1]} of the {size} "
                "labels. The others would get 0, and so be preferred: pad the table to "
                f"{size} columns (with -inf to rule them out), or lower the truncation"
            )
        return F.pad(table.clamp(min=IMPOSSIBLE), (0, size - table.shape[1]))


@dataclass(frozen=True)
class KnownLabels(LabelTerm):
    """Superpixels whose region is known, as ``{superpixel: label}`` or an (N,) array.

    In the array, a negative label means unknown. Labels count from 0, and are also depths.
    """

    labels: Any = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        known = np.array(
            list(self.labels.items()) if isinstance(self.labels, Mapping) else _on_cpu(self.labels)
        )
        if known.ndim == 1:
            known = np.stack([np.arange(len(known)), known], 1)[known >= 0]
        if known.size and (
            known.dtype.kind not in "iu" or known.shape[1:] != (2,) or known.min() < 0
        ):
            raise ValueError("KnownLabels needs whole numbers: {superpixel: label}, or (N,) labels")
        object.__setattr__(self, "labels", tuple(map(tuple, known.tolist())))

    def table(self, scene: Scene, size: int) -> Tensor:
        superpixels, labels = torch.tensor(self.labels, dtype=torch.long).view(-1, 2).T
        if (superpixels >= len(scene)).any() or (labels >= size).any():
            raise ValueError(
                f"KnownLabels needs superpixels below {len(scene)}, and labels below {size}"
            )
        table = torch.zeros(len(scene), size)
        table[superpixels] = IMPOSSIBLE
        table[superpixels, labels] = 0
        return table.to(scene.device)


@dataclass(frozen=True)
class Potentials(LabelTerm):
    """An (N, T or fewer) table of log factors. Labels that have no column get 0.

    A classifier's log probabilities are below 0, so pad them to T columns, with ``-inf`` to rule
    the other labels out.
    """

    log_factors: Any = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        table = np.asarray(_on_cpu(self.log_factors), float).clip(min=IMPOSSIBLE)
        if table.ndim != 2 or not np.isfinite(table).all():
            raise ValueError("Potentials needs an (N, T) table with no NaN or infinite entries")
        object.__setattr__(self, "log_factors", tuple(map(tuple, table.tolist())))

    def potentials(self, scene: Scene) -> Any:
        return self.log_factors


@dataclass(frozen=True)
class Potts(LabelTerm):
    """Neighbours prefer one label: a cut border costs `strength` nats per superpixel's side."""

    strength: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("strength", self.strength)

    def cut_costs(self, scene: Scene) -> Any:
        return self.strength * scene.graph.relative_lengths


def observe_terms(
    terms: Sequence[LabelTerm], prefix: str, scene: Scene, labels: Tensor, size: int, plate: Any
) -> None:
    """Add one factor for all of an image's potentials, and one for all of its cuts."""
    tables = [table for term in terms if (table := term.table(scene, size)) is not None]
    if tables:
        rows, stacked = torch.arange(len(scene), device=scene.device), torch.stack(tables)
        if stuck := rows[(stacked <= IMPOSSIBLE).any(0).all(1)].tolist():
            raise ValueError(f"label_terms rule out every label of superpixel {stuck[0]}")
        with plate:
            pyro.factor(prefix + "label_potentials", stacked.sum(0)[rows, labels])
    costs = [_checked_costs(term, scene) for term in terms]
    if costs := [cost for cost in costs if cost is not None]:
        first, second = torch.from_numpy(scene.graph.edges).to(scene.device).T
        cuts = labels[..., first] != labels[..., second]
        pyro.factor(prefix + "label_cuts", -(sum(costs) * cuts).sum(-1, keepdim=True))


def _on_cpu(given: Any) -> Any:
    """What NumPy can read, which a tensor on a GPU is not."""
    return given.detach().cpu().numpy() if isinstance(given, Tensor) else given


def _checked_costs(term: LabelTerm, scene: Scene) -> Tensor | None:
    if (given := term.cut_costs(scene)) is None:
        return None
    costs, count = torch.as_tensor(given, device=scene.device).float(), len(scene.graph.edges)
    if costs.shape != (count,) or not costs.isfinite().all():
        raise ValueError(f"{type(term).__name__} must give a finite cost for each of {count} edges")
    return costs
