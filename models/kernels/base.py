"""What a kernel is, and the sums, products and weights that its operators make."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from dpyseg.models.basis import Basis
from dpyseg.models.kernels.low_rank import (
    compressed,
    nystrom,
    spread_landmarks,
    with_unit_diagonal,
    with_unit_spread,
)
from dpyseg.models.kernels.sites import DistinctNames, SiteWatcher, kernel_setting
from dpyseg.models.settings import Setting, SharedSites, check_setting, is_fixed
from dpyseg.preprocessing.checks import check_count, make_plain
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.graph import Graph

MAX_RANK = 512
LANDMARKS_PER_RANK = 3  # for a combination of fixed kernels, before it is compressed

_GRAPHS: WeakKeyDictionary[Scene, Graph] = WeakKeyDictionary()


def graph_of(scene: Scene | Graph) -> Graph:
    """The graph that a kernel is given: the scene's, with its values as NumPy arrays.

    A scene always gives the same graph, and shares it with no scene that has other values.

    Examples
    --------
    >>> from dpyseg.models.kernels import graph_of
    >>> from dpyseg.preprocessing import Graph, Scene
    >>> scene = Scene(Graph.grid(1, 2), values={"depth": [3.0, 5.0]})
    >>> graph_of(scene).values["depth"].tolist()
    [[3.0], [5.0]]
    """
    if isinstance(scene, Graph):
        return scene
    if scene.values and scene not in _GRAPHS:
        values = {name: x.cpu().double().numpy() for name, x in scene.values.items()}
        _GRAPHS[scene] = replace(scene.graph, values=values)
    return _GRAPHS.get(scene, scene.graph)


def unit_variances(graph: Graph) -> Tensor:
    return torch.ones(len(graph), dtype=torch.float64)


class NotPositiveDefinite(ValueError):
    """A kernel whose matrix is no covariance."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Subclass this and write `covariance`.

    The matrix is scaled to unit diagonal and cut to `rank`. What the cut loses becomes
    independent noise, of variance `least_noise` or more.

    Kernels can be added, multiplied and weighted, as in ``0.2 * Matern() + ContourKernel()``.
    """

    rank: int = 48
    least_noise: float = 0.01
    #: Set this in a kernel that reads `graph.contours`: its ELBOs are conditional on them.
    uses_contours: ClassVar[bool] = False
    #: Set this in a kernel that reads `graph.values`, for the same reason.
    uses_values: ClassVar[bool] = False
    __array_ufunc__: ClassVar[None] = None  # NumPy then leaves `weight * kernel` to the kernel

    def __post_init__(self) -> None:
        make_plain(self)
        check_count("rank", self.rank, MAX_RANK)
        if not 1e-4 <= self.least_noise < 1:
            raise ValueError(f"least_noise must lie in [0.0001, 1), not {self.least_noise!r}")

    def covariance(self, graph: Graph) -> np.ndarray | Tensor:
        """(N, N): the covariance of a layer between superpixels."""
        if type(self).loadings is Kernel.loadings:
            raise NotImplementedError(f"{type(self).__name__} must define covariance(graph)")
        loadings = self.loadings(graph_of(graph)).double()
        return with_unit_diagonal(loadings @ loadings.T)

    def variances(self, graph: Graph) -> Tensor:
        """(N,): the diagonal of the covariance, which sets this kernel's share of a sum."""
        if type(self).covariance is Kernel.covariance:
            return unit_variances(graph)
        return self._checked_covariance(graph).diagonal().clone()

    def loadings(self, graph: Graph) -> Tensor:
        """(N, rank or fewer): A, with A A' close to the correlation matrix."""
        # The choice of method below must not depend on whether the caller wants gradients.
        with torch.enable_grad(), SiteWatcher() as sites:
            matrix = self._checked_covariance(graph)
        scale = matrix.diagonal().rsqrt()
        correlation = matrix * scale * scale[:, None]
        if not torch.allclose(correlation, correlation.T, atol=1e-5):  # also false for NaN
            raise NotPositiveDefinite(
                f"kernel {self!r} is not positive definite: "
                "it must be finite and symmetric, with a positive diagonal"
            )
        values, vectors = torch.linalg.eigh(correlation.detach())
        if values[0] < -1e-6 * values[-1]:
            raise NotPositiveDefinite(
                f"kernel {self!r} is not positive definite: it has the eigenvalue {values[0]:.3g}"
            )
        if sites.met or matrix.requires_grad:  # eigenvectors jump with a setting; landmarks do not
            landmarks = spread_landmarks(self._positions(graph), self.rank)
            return nystrom(correlation[:, landmarks], landmarks)
        return vectors[:, -self.rank :] * values[-self.rank :].clamp(min=0).sqrt()

    def basis(self, graph: Graph | Scene) -> Basis:
        loadings = self.loadings(graph_of(graph))
        return Basis.from_loadings(loadings, self.least_noise, self.uses_contours, self.uses_values)

    def __add__(self, other: Kernel) -> KernelSum:
        return KernelSum((self, other)) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> Kernel:
        """`sum` starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, other: Kernel | Setting) -> KernelProduct | WeightedKernel:
        if isinstance(other, Kernel):
            return KernelProduct((self, other))
        return WeightedKernel(other, self)

    def __rmul__(self, weight: Setting) -> WeightedKernel:
        return WeightedKernel(weight, self)

    def _checked_covariance(self, graph: Graph) -> Tensor:
        matrix = torch.as_tensor(self.covariance(graph)).double()
        if matrix.shape != (len(graph), len(graph)):
            raise ValueError(
                f"{self!r} gave shape {tuple(matrix.shape)} for {len(graph)} superpixels"
            )
        return matrix

    def _positions(self, graph: Graph) -> np.ndarray:
        """(N, D): points that lie close where correlation is high, whatever the settings are."""
        return graph.centres


@dataclass(frozen=True, kw_only=True)
class Independent(Kernel):
    """No correlation at all, which turns the DPY into the plain Pitman-Yor process."""

    def covariance(self, graph: Graph | Scene) -> Tensor:
        return torch.eye(len(graph), dtype=torch.float64)

    def variances(self, graph: Graph) -> Tensor:
        return unit_variances(graph)

    def loadings(self, graph: Graph) -> Tensor:
        return torch.zeros(len(graph), 1)


@dataclass(frozen=True, eq=False)
class _Factor:
    """A part of a combination, or a weight, at the current value of its settings."""

    loadings: Tensor  #: (N, R), of its correlations
    variances: Tensor  #: (N,)
    positions: np.ndarray  #: (N, D), among which to spread landmarks. No setting changes them.
    fixed: bool

    def columns(self, landmarks: list[int]) -> Tensor:
        """(N, M): the covariances with M landmarks."""
        scaled = self.loadings * self.variances.sqrt()[:, None]
        return scaled @ scaled[landmarks].T


@dataclass(eq=False)
class _FixedWork:
    """What stays the same on one graph while the settings of a combination are being fitted."""

    kernel: Kernel
    factors: dict[int, _Factor] = field(default_factory=dict)  #: by place among the leaves
    landmarks: list[int] = field(default_factory=list)


_FIXED_WORK: WeakKeyDictionary[Graph, _FixedWork] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True, repr=False)
class Combination(Kernel):
    """Kernels and weights whose covariances are combined entry by entry.

    The leaves of the expression, each cut to its own rank, give the covariances with a few
    landmarks. The loadings follow from those, by Nystrom's method, with no (N, N) matrix.
    """

    #: None takes the largest among the parts.
    rank: int = None  # type: ignore[assignment]
    #: None takes the largest among the parts.
    least_noise: float = None  # type: ignore[assignment]
    _symbol: ClassVar[str] = "*"

    def __post_init__(self) -> None:
        for name, default in self._defaults().items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        super().__post_init__()

    def __repr__(self) -> str:
        if self._has_defaults():
            return f" {self._symbol} ".join(map(self._operand_repr, self._operands()))
        in_order = sorted(fields(self), key=lambda each: bool(each.kw_only))
        settings = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in in_order)
        return f"{type(self).__name__}({settings})"

    @property
    def uses_contours(self) -> bool:  # type: ignore[override]
        return any(part.uses_contours for part in self._kernels())

    @property
    def uses_values(self) -> bool:  # type: ignore[override]
        return any(part.uses_values for part in self._kernels())

    def covariance(self, graph: Graph | Scene) -> Tensor:
        graph = graph_of(graph)
        return self._from_leaves(lambda leaf: leaf._checked_covariance(graph))

    def variances(self, graph: Graph) -> Tensor:
        return self._from_leaves(lambda leaf: leaf.variances(graph))

    def loadings(self, graph: Graph) -> Tensor:
        work = _FIXED_WORK.get(graph)
        work = work if work and work.kernel is self else _FixedWork(self)
        taken: set[str] = set()
        factors = [
            work.factors.get(place) or _factor(leaf, graph, taken)
            for place, leaf in enumerate(self._leaves())
        ]
        fixed = all(factor.fixed for factor in factors)
        if not work.landmarks:
            positions = np.hstack([factor.positions for factor in factors])
            count = self.rank * (LANDMARKS_PER_RANK if fixed else 1)
            work.landmarks = spread_landmarks(positions, count)
        scale = self._combined(factor.variances for factor in factors).rsqrt()
        columns = self._combined(factor.columns(work.landmarks) for factor in factors)
        loadings = nystrom(columns * scale[work.landmarks] * scale[:, None], work.landmarks)
        if fixed:  # ranks add and multiply as covariances do, and further columns would be empty
            most = self._combined(factor.loadings.shape[1] for factor in factors)
            return compressed(loadings, min(self.rank, most))
        work.factors = {place: factor for place, factor in enumerate(factors) if factor.fixed}
        _FIXED_WORK[graph] = work
        return loadings  # not compressed, because eigenvectors jump as a setting changes

    def _operands(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _kernels(self) -> list[Kernel]:
        return [operand for operand in self._operands() if isinstance(operand, Kernel)]

    def _leaves(self) -> Iterator[Any]:
        """The weights and the plain kernels of the whole expression, from left to right."""
        for operand in self._operands():
            yield from operand._leaves() if isinstance(operand, Combination) else [operand]

    def _combined(self, values: Iterable[Any]) -> Any:
        """The expression, with one value in place of each leaf."""
        values = iter(values)
        operands = (
            operand._combined(values) if isinstance(operand, Combination) else next(values)
            for operand in self._operands()
        )
        return reduce(operator.add if self._symbol == "+" else operator.mul, operands)

    def _from_leaves(self, measure: Callable[[Kernel], Tensor]) -> Tensor:
        taken: set[str] = set()

        def value(leaf: Any) -> Tensor:
            with DistinctNames(taken):
                return measure(leaf) if isinstance(leaf, Kernel) else _weight(leaf)

        return self._combined(map(value, self._leaves()))

    def _defaults(self) -> dict[str, float]:
        parts = self._kernels()
        return {name: max(getattr(p, name) for p in parts) for name in ("rank", "least_noise")}

    def _has_defaults(self) -> bool:
        return all(getattr(self, name) == value for name, value in self._defaults().items())

    def _operand_repr(self, operand: Any) -> str:
        is_formula = isinstance(operand, Combination) and operand._has_defaults()
        return f"({operand!r})" if is_formula and self._symbol == "*" else repr(operand)


def _weight(setting: Setting) -> Tensor:
    if is_fixed(setting):  # in double precision, so that covariances add up exactly
        return torch.tensor(setting, dtype=torch.float64)
    return kernel_setting("kernel_weight", setting).double()


def _factor(leaf: Any, graph: Graph, taken: set[str]) -> _Factor:
    # The loadings and the variances may both meet a site, which must be drawn only once.
    with SharedSites(), DistinctNames(taken) as sites, torch.enable_grad():
        if isinstance(leaf, Kernel):
            loadings = leaf.loadings(graph).double()
            variances = torch.as_tensor(leaf.variances(graph)).double()
        else:
            loadings, variances = unit_variances(graph)[:, None], _weight(leaf).expand(len(graph))
    # Rows that explain more than the whole variance are shrunk, as they are in a basis.
    loadings = loadings * loadings.square().sum(1, keepdim=True).clamp(min=1).rsqrt()
    fixed = not (sites.met or loadings.requires_grad or variances.requires_grad)
    if not isinstance(leaf, Kernel):
        return _Factor(loadings, variances, np.empty((len(graph), 0)), fixed)
    if fixed:
        return _Factor(loadings, variances, loadings.numpy(), fixed)
    return _Factor(loadings, variances, with_unit_spread(leaf._positions(graph)), fixed)


@dataclass(frozen=True, repr=False)
class _Chain(Combination):
    """Any number of kernels, joined by one operator."""

    parts: tuple[Kernel, ...]

    def __post_init__(self) -> None:
        given = self.parts if isinstance(self.parts, tuple | list) else ()
        if not given or not all(isinstance(part, Kernel) for part in given):
            raise TypeError(f"parts must be a tuple of one or more kernels, not {self.parts!r}")
        parts: list[Kernel] = []
        for part in given:  # brackets make no difference: (a + b) + c == a + (b + c)
            alike = isinstance(part, type(self)) and part._has_defaults()
            parts += part._operands() if alike else [part]  # type: ignore[attr-defined]
        object.__setattr__(self, "parts", tuple(parts))
        super().__post_init__()

    def _operands(self) -> tuple[Any, ...]:
        return self.parts


@dataclass(frozen=True, repr=False)
class KernelSum(_Chain):
    """``a + b``: superpixels are correlated as far as either kernel correlates them."""

    _symbol: ClassVar[str] = "+"


@dataclass(frozen=True, repr=False)
class KernelProduct(_Chain):
    """``a * b``: superpixels are correlated only as far as both kernels correlate them."""


@dataclass(frozen=True, repr=False)
class WeightedKernel(Combination):
    """``weight * kernel``. Layers have unit variance, so a weight matters only within a sum."""

    #: Unless it is a number, it is the parameter or site ``kernel_weight``.
    weight: Setting
    kernel: Kernel

    def __post_init__(self) -> None:
        check_setting("kernel_weight", self.weight)
        if not isinstance(self.kernel, Kernel):
            raise TypeError(f"kernel must be an instance of Kernel, not {self.kernel!r}")
        super().__post_init__()

    def _operands(self) -> tuple[Any, ...]:
        return self.weight, self.kernel


def is_built_in(kernel: Kernel) -> bool:
    """Whether a kernel and all its parts are dpyseg's own, so that `==` sees every setting."""
    parts = kernel._kernels() if isinstance(kernel, Combination) else []
    return type(kernel).__module__.startswith(f"{__package__}.") and all(map(is_built_in, parts))
