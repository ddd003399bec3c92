"""The exact posterior of a tiny model, written from the thesis with SciPy alone."""

import itertools
from dataclasses import replace

import numpy as np
from planted import StudentT, painted
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp

from dpyseg.models import DPY, HPY, Gaussian, KnownLabels, Poisson, Potts
from dpyseg.models.base import prefixed
from dpyseg.models.kernels import graph_of


def log_beta(concentration):
    return gammaln(concentration).sum(-1) - gammaln(concentration.sum(-1))


def log_dirichlet(value, concentration):
    return (((concentration - 1) * np.log(value)).sum(-1) - log_beta(concentration)).sum(-1)


def stick_prior(sticks, size):
    return 1 - sticks.discount, sticks.concentration + sticks.discount * np.arange(1, size)


def stick_posterior(sticks, size, choices):
    a, b = stick_prior(sticks, size)
    k = np.arange(size - 1)[:, None]
    return a + (np.asarray(choices) == k).sum(1), b + (np.asarray(choices) > k).sum(1)


def log_choices(sticks, size, choices):
    """ln p(choices) with the sticks integrated out."""
    return (
        betaln(*stick_posterior(sticks, size, choices)) - betaln(*stick_prior(sticks, size))
    ).sum()


def log_marginal(likelihood, x, inside):
    """ln p(the rows of x that are `inside` one class), each predicted from those before it."""
    rows, total = x[inside], 0.0
    if isinstance(likelihood, Gaussian):
        size = x.shape[1]
        if likelihood.covariance == "diagonal" and size > 1:
            return sum(log_marginal(likelihood, column[:, None], inside) for column in x.T)
        mean, count, freedom = x.mean(0), likelihood.spread, likelihood.concentration + size - 1
        scatter = np.diag(freedom * likelihood.spread * x.var(0))
        for row in rows:
            shape = scatter * (count + 1) / count / (freedom - size + 1)
            total += stats.multivariate_t(mean, shape, freedom - size + 1).logpdf(row)
            scatter = scatter + count / (count + 1) * np.outer(row - mean, row - mean)
            mean, count, freedom = (count * mean + row) / (count + 1), count + 1, freedom + 1
        return total
    if isinstance(likelihood, StudentT):
        normal = stats.norm.ppf((np.arange(400) + 0.5) / 400)
        locs, scales = x.mean(0) + x.std(0, ddof=1) * normal[:, None], np.exp(normal[2::5] / 2 - 1)
        table = stats.t.logpdf(rows[:, None, None], 4, locs, scales[:, None, None]).sum(0)
        return logsumexp(logsumexp(table, 1, b=1 / len(locs)).sum(1), b=1 / len(scales))
    share = likelihood.adaptation
    rho = likelihood.concentration * (1 - share + share * x.sum(0) / x.sum(0).mean())
    rate = rho.sum() * len(x) / x.sum()
    for row in rows:
        if isinstance(likelihood, Poisson):
            total += stats.nbinom.logpmf(row, rho, rate / (rate + 1)).sum()
        else:
            total += stats.dirichlet_multinomial.logpmf(row, rho, row.sum())
        rho, rate = rho + row, rate + 1
    return total


def log_borders(borders, graph, labels):
    """ln p(the strengths of the contours | labels)."""
    contours, cut = graph.contours, np.not_equal(*labels[graph.edges.T])
    strengths = (2 * contours - 1) / np.sqrt(contours * (1 - contours))
    spread = borders.spread * np.sqrt(np.sqrt(graph.areas.mean()) / graph.lengths)
    return stats.norm.logpdf(
        strengths, np.where(cut, borders.between, borders.inside), spread
    ).sum()


def log_joints(model, data):
    """ln p(labels, data) for every labelling of one row of superpixels, with `detail=None`."""
    scene, plain = data[0], painted(np.zeros((1, len(data[0])), int))
    priors = []
    for fixed in _with_fixed_settings(model):
        basis = [fixed.kernel.basis(graph_of(scene))] if isinstance(fixed, DPY) else None
        exact = Posterior(DPY(truncation=1), plain)
        exact.model, exact.bases = fixed, basis
        labellings = list(itertools.product(range(model.truncation), repeat=len(scene)))
        priors.append([exact._log_labels(0, np.array(labels)) for labels in labellings])
    x = scene.measurements["colour"].double().numpy()
    likelihood, joints = model.likelihood("colour", scene.kind_of("colour")), {}
    for labels, prior in zip(labellings, logsumexp(priors, 0, b=1 / len(priors)), strict=True):
        own = np.array(labels)
        joints[labels] = prior + sum(log_marginal(likelihood, x, own == k) for k in set(labels))
        if model.borders and scene.graph.contours.any():
            joints[labels] += log_borders(model.borders, scene.graph, own)
        for term in model.label_terms:
            if isinstance(term, Potts):
                joints[labels] -= term.strength * (np.diff(own) != 0).sum()
            elif isinstance(term, KnownLabels):
                joints[labels] -= 1e4 * sum(own[i] != label for i, label in term.labels)
    return joints


def _with_fixed_settings(model):
    """The model at evenly spaced quantiles of its hyperprior, which must be uniform."""
    for part, setting in (("sticks", "discount"), ("kernel", "length_scale")):
        if hasattr(prior := getattr(getattr(model, part, None), setting, None), "low"):
            values = np.linspace(prior.low.item(), prior.high.item(), 17)[1::2].tolist()
            parts = [replace(getattr(model, part), **{setting: value}) for value in values]
            return [replace(model, **{part: each}) for each in parts]
    return [model]


class Posterior:
    """Enumerates every labelling. Layers must have rank 1, and are integrated on a grid."""

    def __init__(self, model, data):
        self.model, self.data = model, data
        self.shared = not isinstance(model, DPY)
        self.counts = [scene.counts["colour"].double().numpy() for scene in data]
        self.weights = [model.detail / x.sum(1).mean() for x in self.counts]
        totals = sum(w * x.sum(0) for w, x in zip(self.weights, self.counts, strict=True))
        share = model.appearance.adaptation
        self.rho = model.appearance.concentration * (1 - share + share * totals / totals.mean())
        self.classes = model.category_truncation if self.shared else model.truncation
        self.bases = None if isinstance(model, HPY) else [model.kernel.basis(s.graph) for s in data]
        self.log_labels = [
            {
                z: self._log_labels(j, np.array(z))
                for z in itertools.product(range(model.truncation), repeat=len(s))
            }
            for j, s in enumerate(data)
        ]
        categories = list(itertools.product(range(self.classes), repeat=model.truncation))
        joint = {
            (labels, chosen): self._log_joint(labels, chosen)
            for labels in itertools.product(*self.log_labels)
            for chosen in (
                itertools.product(categories, repeat=len(data)) if self.shared else [None]
            )
        }
        self.log_evidence = logsumexp(list(joint.values()))
        self.log_discrete = {key: value - self.log_evidence for key, value in joint.items()}

    def _log_thresholds(self, thresholds):
        a, b = stick_prior(self.model.sticks, self.model.truncation)
        log_sticks = (a - 1) * stats.norm.logcdf(thresholds) + (b - 1) * stats.norm.logsf(
            thresholds
        )
        return log_sticks - betaln(a, b) + stats.norm.logpdf(thresholds)

    def _log_crossings(self, image, labels, thresholds, weights):
        """(..., T-1): ln p(each layer stops and passes the superpixels that it should)."""
        basis = self.bases[image]
        gaps = thresholds[..., None] - weights[..., None] * basis.loadings[:, 0].numpy()
        margins = gaps / basis.noise.sqrt().numpy()
        k = np.arange(self.model.truncation - 1)[:, None]
        return (
            stats.norm.logcdf(margins) * (labels == k) + stats.norm.logsf(margins) * (labels > k)
        ).sum(-1)

    def _log_labels(self, image, labels):
        if self.bases is None or self.model.truncation == 1:
            return log_choices(self.model.sticks, self.model.truncation, labels)
        grid, step = np.linspace(-7, 7, 71, retstep=True)
        thresholds, weights = grid[:, None, None], grid[None, :, None]
        density = self._log_thresholds(thresholds) + stats.norm.logpdf(weights)
        crossings = self._log_crossings(image, labels, thresholds, weights)
        return (logsumexp(density + crossings, axis=(0, 1)) + 2 * np.log(step)).sum()

    def _appearance(self, labels, chosen):
        concentration = np.tile(self.rho, (self.classes, 1))
        for j, (x, weight) in enumerate(zip(self.counts, self.weights, strict=True)):
            own = np.array(labels[j])
            np.add.at(concentration, np.array(chosen[j])[own] if self.shared else own, weight * x)
        return concentration

    def _log_joint(self, labels, chosen):
        value = (log_beta(self._appearance(labels, chosen)) - log_beta(self.rho)).sum()
        for x, weight, table, own in zip(
            self.counts, self.weights, self.log_labels, labels, strict=True
        ):
            value += table[own] + weight * (gammaln(x.sum(1) + 1) - gammaln(x + 1).sum(1)).sum()
        return value + (
            log_choices(self.model.category_sticks, self.classes, sum(chosen, ()))
            if self.shared
            else 0
        )

    def log_prob(self, draws):
        """(S,): the posterior's log density at draws of every site, each of shape (S, ...)."""
        prefixes = [prefix for prefix, _ in prefixed(self.data)]
        members = {}
        for n in range(len(draws["colour_appearance"])):
            labels = tuple(tuple(draws[p + "labels"][n].ravel()) for p in prefixes)
            chosen = (
                tuple(tuple(draws[p + "categories"][n].ravel()) for p in prefixes)
                if self.shared
                else None
            )
            members.setdefault((labels, chosen), []).append(n)
        result = np.zeros(len(draws["colour_appearance"]))
        for (labels, chosen), rows in members.items():
            own = {name: value[rows] for name, value in draws.items()}
            value = log_dirichlet(own["colour_appearance"], self._appearance(labels, chosen))
            if self.shared:
                posterior = stick_posterior(
                    self.model.category_sticks, self.classes, sum(chosen, ())
                )
                value += stats.beta.logpdf(own["category_sticks"], *posterior).sum(-1)
            for j, prefix in enumerate(prefixes):
                value += self._log_regions(
                    j, labels[j], {k.removeprefix(prefix): v for k, v in own.items()}
                )
            result[rows] = value + self.log_discrete[labels, chosen]
        return result

    def _log_regions(self, image, labels, draws):
        """ln p(sticks or layers | labels)."""
        if self.bases is None:
            posterior = stick_posterior(self.model.sticks, self.model.truncation, labels)
            return stats.beta.logpdf(draws["region_sticks"], *posterior).sum(-1)
        thresholds = draws["thresholds"]
        if "layers" in draws:
            under = np.concatenate(
                [draws["layers"] < thresholds[..., None], np.ones_like(draws["layers"][:, :1])], 1
            )
            assert (under.argmax(1) == labels).all()
            covariance = self.bases[image].covariance().numpy()
            layers = (
                stats.multivariate_normal(cov=covariance)
                .logpdf(draws["layers"])
                .reshape(thresholds.shape)
            )
        else:
            weights = draws["weights"][..., 0]
            layers = stats.norm.logpdf(weights) + self._log_crossings(
                image, np.array(labels), thresholds, weights
            )
        return (self._log_thresholds(thresholds) + layers).sum(-1) - self.log_labels[image][labels]
