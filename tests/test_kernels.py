"""Sums, products and weights of kernels, kernels on values, and the sites that kernels meet."""

from dataclasses import dataclass, replace

import numpy as np
import pyro
import pytest
import torch
from planted import blank, halves, painted
from pyro import poutine
from pyro.distributions import LogNormal, Normal
from scipy.spatial.distance import cdist

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.models import (
    DPY,
    ContourKernel,
    DistanceKernel,
    Independent,
    Kernel,
    KernelProduct,
    KernelSum,
    Learned,
    Matern,
    SquaredExponential,
    WeightedKernel,
)
from dpyseg.models.layers import basis_of
from dpyseg.preprocessing import Data, Graph, Scene

RNG = np.random.default_rng(0)
GRAPH = Graph.from_superpixels(np.arange(42).reshape(6, 7), RNG.random((6, 7)) ** 6)
BANDS = RNG.normal(size=(42, 3)).astype(np.float32).astype(float) * [1, 2, 4]
SCENE = Scene(GRAPH, {"colour": np.ones((42, 2))}, values={"bands": BANDS})
PRIOR = LogNormal(-1.0, 0.3)


@dataclass(frozen=True)
class Rows(Kernel):
    """Its variance grows from left to right."""

    def covariance(self, graph):
        rows, deviation = graph.centres[:, :1], 0.5 + 2 * graph.centres[:, 1]
        return np.exp(-cdist(rows, rows)) * np.outer(deviation, deviation)


@dataclass(frozen=True)
class Waves(Kernel):
    def loadings(self, graph):
        angle = 3 * torch.from_numpy(graph.centres[:, 1])
        return 0.9 * torch.stack([angle.cos(), angle.sin()], 1)


@dataclass(frozen=True)
class Drawn(Kernel):
    def covariance(self, graph):
        distance = torch.from_numpy(cdist(graph.centres, graph.centres))
        return 2 * torch.exp(-distance / pyro.sample("reach", PRIOR))


@dataclass(frozen=True)
class Fitted(Kernel):
    def covariance(self, graph):
        distance = torch.from_numpy(cdist(graph.centres, graph.centres))
        return torch.exp(-distance / pyro.param("reach", torch.tensor(0.3)))


def dense(kernel):
    return np.asarray(kernel.covariance(SCENE if kernel.uses_values else GRAPH))


def correlation(matrix):
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))


def sites(function, *arguments):
    nodes = poutine.trace(function).get_trace(*arguments).nodes
    return {name: site["value"] for name, site in nodes.items() if not name.startswith("_")}


def test_each_kernel_has_its_exact_covariance():
    distance = cdist(GRAPH.centres, GRAPH.centres) / 0.25
    np.testing.assert_allclose(dense(Matern(0.25, 0.5, rank=2)), np.exp(-distance))
    np.testing.assert_allclose(dense(SquaredExponential()), np.exp(-(distance**2) / 2))
    np.testing.assert_array_equal(dense(Independent()), np.eye(42))
    columns = GRAPH.centres[:, 1:]
    waves = 0.81 * np.cos(3 * cdist(columns, columns)) + 0.19 * np.eye(42)
    np.testing.assert_allclose(dense(Waves()), waves)
    ties = GRAPH.adjacency(np.exp(-15 * GRAPH.contours)).toarray()
    root = np.linalg.inv(np.diag(ties.sum(1) + 0.0003 * 1000 / 42) - ties)
    np.testing.assert_allclose(dense(ContourKernel(rank=2)), correlation(root @ root.T))
    with pytest.raises(NotImplementedError, match="must define covariance"):
        DPY(kernel=Matern() + Kernel())


@pytest.mark.parametrize(
    "formula",
    [
        lambda k: 0.2 * k["matern"] + k["contour"],
        lambda k: k["matern"] * k["contour"],
        lambda k: k["rows"] * np.float32(0.5) + np.int64(2) * k["waves"],
        lambda k: sum([k["rows"], k["bands"], k["independent"]]),
        lambda k: 3 * (k["rows"] + k["independent"]) * (k["bands"] + 0.1 * k["waves"] * k["rows"]),
    ],
)
def test_combinations_match_dense_algebra(formula):
    full = {"rank": 42, "least_noise": 1e-4}
    kernels = {
        "matern": Matern(**full),
        "contour": ContourKernel(**full),
        "bands": Matern(1.0, on="bands", **full),
        "rows": Rows(**full),
        "waves": Waves(**full),
        "independent": Independent(**full),
    }
    kernel, expected = formula(kernels), formula({n: dense(k) for n, k in kernels.items()})
    np.testing.assert_allclose(kernel.covariance(SCENE), expected, rtol=1e-12)
    np.testing.assert_allclose(kernel.basis(SCENE).covariance(), correlation(expected), atol=2e-3)


@pytest.mark.parametrize(
    "kernel",
    [
        0.2 * Matern() + ContourKernel(),
        Learned(0.2) * Matern() + ContourKernel(),
        Matern(0.5) * ContourKernel(),
        Matern(Learned(0.5)) * ContourKernel(),
    ],
)
def test_the_default_rank_stays_close_to_the_covariance_on_a_photograph(kernel, photo_data):
    graph = photo_data[0].graph
    expected = correlation(kernel.covariance(graph).detach().numpy())
    basis = replace(kernel, least_noise=1e-3).basis(graph)
    assert basis.rank == 48
    assert np.abs(basis.covariance().detach().numpy() - expected).mean() < 0.01
    assert replace(kernel, rank=7).basis(graph).rank == 7


def test_a_combination_forms_no_square_matrix_when_its_parts_do_not():
    graph = Graph.grid(100, 100)
    kernel = (Matern(rank=4) + Independent(rank=4)) * ContourKernel(rank=4) + Waves(rank=4)
    with torch.profiler.profile(record_shapes=True) as profile:
        kernel.basis(graph)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert max(shape.count(len(graph)) for shape in shapes) == 1


@pytest.mark.parametrize("kernel", [5 * Rows() + ContourKernel(rank=6), Rows() * Matern(rank=6)])
def test_prior_draws_keep_the_stick_breaking_marginals(kernel):
    thresholds = torch.special.ndtri(torch.tensor([0.3, 0.6]))
    model = poutine.condition(DPY(kernel=kernel, truncation=3), {"thresholds": thresholds})
    with pyro.plate("draws", 10_000, dim=-3):
        labels = model(blank((3, 4)))["labels"].reshape(10_000, -1)
    assert np.abs(np.eye(3)[labels].mean(0) - [0.3, 0.42, 0.28]).max() < 0.02


def test_combinations_compare_by_value_and_print_as_they_are_written():
    a, b, c = Matern(), ContourKernel(), Matern(0.5, on="bands")
    assert (a + b) + c == a + (b + c) == sum([a, b, c]) == KernelSum([a, b, c])
    assert len({np.float64(0.2) * a, a * 0.2, WeightedKernel(0.2, a), 0.3 * a}) == 2
    assert a + b != a * b == KernelProduct((a, b))
    assert repr(0.2 * a + b) == f"0.2 * {a} + {b}"
    for kernel in (2 * (a + b) * c, a * (Learned(2.0) * b), replace(a + b, rank=9) + c):
        assert eval(repr(kernel)) == kernel
    assert repr(a) == "Matern(rank=48, least_noise=0.01, length_scale=0.25, smoothness=1.5)"

    @dataclass(frozen=True)
    class Cauchy(DistanceKernel):
        pass

    assert "on=" not in repr(Cauchy()) and repr(Cauchy(on="x")).endswith(", on='x')")


def test_a_basis_knows_what_its_parts_have_seen():
    a, b, c = Matern(), ContourKernel(), Matern(on="bands")
    bases = [basis_of(k, SCENE).to(torch.device("meta")) for k in (a + a, a + 2 * b, a * (a + c))]
    assert [(x.uses_contours, x.uses_values) for x in bases] == [(0, 0), (1, 0), (0, 1)]


@pytest.mark.parametrize("weight", [0, -1, np.nan, np.inf, "1", Learned(0.0), Normal(1.0, 1.0)])
def test_an_invalid_weight_is_refused_by_name(weight):
    with pytest.raises(ValueError, match="kernel_weight must be a positive number"):
        weight * Matern()


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda: Matern() + 1, TypeError, "unsupported operand"),
        (lambda: KernelSum(()), TypeError, "parts must be"),
        (lambda: KernelProduct((Matern(), 2)), TypeError, "parts must be"),
        (lambda: KernelSum((Matern(),), rank=0), ValueError, "rank"),
        (lambda: Matern(on=3), TypeError, "on must be"),
        (lambda: Matern(on="depth").basis(SCENE), ValueError, r"values 'depth'.*\['bands'\]"),
    ],
)
def test_invalid_parts_are_refused_by_name(declare, error, message):
    with pytest.raises(error, match=message):
        declare()


def test_a_kernel_on_values_measures_in_units_of_their_spread():
    kernel, spread = Matern(0.5, 0.5, on="bands"), np.sqrt(BANDS.var(0).sum())
    np.testing.assert_allclose(dense(kernel), np.exp(-cdist(BANDS, BANDS) / spread / 0.5))
    constant = replace(SCENE, values={"bands": np.full(42, 0.1)})
    assert basis_of(kernel, constant).covariance().min() == pytest.approx(0.99, abs=1e-4)


def test_scenes_that_share_a_graph_keep_their_own_values():
    @dataclass(frozen=True)
    class Signs(Kernel):
        def covariance(self, graph):
            signs = np.sign(graph.values["bands"][:, 0])
            assert isinstance(graph.values["bands"], np.ndarray)
            return np.outer(signs, signs)

    kernel, other = Signs(), replace(SCENE, values={"bands": np.abs(BANDS)})
    first, second = basis_of(kernel, SCENE), basis_of(kernel, other)
    assert first.covariance().min() < -0.9 and second.covariance().min() > 0.9
    assert basis_of(kernel, SCENE) is first


def test_the_cache_trusts_equality_only_among_built_in_parts():
    class Reach(Kernel):
        def __init__(self, reach):
            object.__setattr__(self, "reach", reach)  # not a field, so `==` overlooks it

        def covariance(self, graph):
            return np.exp(-cdist(graph.centres, graph.centres) / self.reach)

    short, long = (basis_of(2 * Reach(reach) + Matern(), SCENE) for reach in (0.1, 9))
    assert long.covariance().mean() > short.covariance().mean() + 0.3
    assert basis_of(Matern() + Matern(), SCENE) is basis_of(Matern() + Matern(), SCENE)


def test_colliding_names_are_numbered_from_left_to_right():
    inner = Learned(2.0) * Matern(Learned(0.2)) + Matern(Learned(0.3))
    kernel = Matern(Learned(0.1)) * inner + Learned(3.0) * Drawn() * Drawn()
    expected = {"length_scale": 0.1, "length_scale_2": 0.2, "length_scale_3": 0.3}
    expected |= {"kernel_weight": 2, "kernel_weight_2": 3}
    for function in (kernel.basis, kernel.basis, kernel.covariance):
        found = sites(function, GRAPH)
        assert found.pop("reach") != found.pop("reach_2")
        assert {name: x.item() for name, x in found.items()} == pytest.approx(expected)
    assert set(pyro.get_param_store().keys()) == set(expected)


SAMPLED = [
    (Drawn(rank=12), "reach"),
    (Matern(PRIOR, rank=12), "length_scale"),
    (PRIOR * Matern(rank=12) + ContourKernel(rank=6), "kernel_weight"),
    (Matern(PRIOR, on="bands", rank=12) * ContourKernel(rank=6), "length_scale"),
    (Drawn(rank=12) + Rows(rank=6), "reach"),
]


@pytest.mark.parametrize(("kernel", "name"), SAMPLED)
def test_a_sampled_setting_is_in_every_trace_and_is_shared_by_images(kernel, name):
    model, data = DPY(kernel=kernel, truncation=3), Data([SCENE, replace(SCENE)])
    first, second = sites(model, data), sites(model, data)
    assert first[name] != second[name]
    assert [found for found in second if name in found] == [name]


@pytest.mark.parametrize(("kernel", "name"), SAMPLED)
def test_loadings_are_one_smooth_function_of_a_sampled_setting(kernel, name):
    def loadings(value):
        return poutine.condition(basis_of, {name: value})(kernel, SCENE).loadings

    value = torch.tensor(0.3, requires_grad=True)
    tracked, weights = loadings(value), torch.randn(42, 12)
    with torch.no_grad():
        assert loadings(value).equal(tracked) and loadings(torch.tensor(0.3)).equal(tracked)
        path = torch.stack([loadings(x) for x in torch.logspace(-1, 0.5, 60)])
        difference = (loadings(value + 0.002) - loadings(value - 0.002)) / 0.004
    assert 0 < path.diff(dim=0).abs().max() < 0.1
    slope = torch.autograd.grad((tracked * weights).sum(), value)[0]
    assert slope.item() == pytest.approx((difference * weights).sum().item(), rel=0.01, abs=0.01)


def test_a_users_learned_kernel_is_the_same_without_gradients():
    tracked = basis_of(Fitted(rank=12), SCENE).loadings
    with torch.no_grad():
        assert tracked.requires_grad and basis_of(Fitted(rank=12), SCENE).loadings.equal(tracked)


def test_a_batched_setting_is_refused():
    with pyro.plate("particles", 4), pytest.raises(ValueError, match="kernel_weight has shape"):
        basis_of(PRIOR * Matern() + Matern(), SCENE)


def test_declaring_a_model_leaves_no_trace_of_its_kernels_sites():
    state = torch.get_rng_state()
    assert sites(lambda: DPY(kernel=PRIOR * Drawn() + Matern(Learned(0.2)))) == {}
    assert torch.get_rng_state().equal(state) and not pyro.get_param_store().keys()


@pytest.mark.parametrize(
    "kernel",
    [
        replace(0.2 * Matern() + ContourKernel(), rank=20),
        Matern(1.0) * ContourKernel(),
        Learned(0.5) * Matern() + SquaredExponential(),
    ],
)
def test_a_combination_recovers_planted_halves_and_is_saved(kernel, tmp_path):
    truth = halves(6, 8)
    fit = dpyseg.fit(DPY(kernel=kernel, detail=None, truncation=4), painted(truth))
    assert adjusted_rand(fit.labels[0], truth) == 1 and fit.notes == []
    fit.save(tmp_path / "fit.npz")
    loaded = dpyseg.load(tmp_path / "fit.npz")
    assert loaded.declared.kernel == kernel and (loaded.labels[0] == fit.labels[0]).all()


def test_values_join_superpixels_that_distance_cannot():
    truth = np.random.default_rng(0).integers(2, size=(10, 10))
    scene = replace(painted(truth, total=3, purity=0.6)[0], values={"depth": truth.ravel()})
    models = [
        DPY(kernel=Matern(on=on), histograms=["colour"], detail=None, truncation=4)
        for on in ("depth", None)
    ]
    on_depth, on_centres = (dpyseg.fit(model, Data([scene])) for model in models)
    assert adjusted_rand(on_depth.labels[0], truth) == 1
    assert adjusted_rand(on_centres.labels[0], truth) < 0.9
