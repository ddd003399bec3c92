"""Checks on the regions that a fit has found. Their limits were chosen on BSDS500 `val`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from dpyseg.analysis.findings import Advice, Direction, Finding
from dpyseg.analysis.pointwise import Summary
from dpyseg.analysis.predictive import measured_sites, visible_rows
from dpyseg.inference.record import Fit
from dpyseg.models.borders import Borders
from dpyseg.models.tracing.structure import ImageStructure, Structure
from dpyseg.preprocessing import Scene

MOST_IN_LAST = 0.01
MOST_IN_ONE = 0.99  # of the superpixels
STRUCTURED = 0.6  # Geary's C, which is 1 for noise and 0 where neighbours are alike
MOST_SPECKS, FEWEST_SPECKS = 0.04, 8  # as a share of the superpixels, and as a number
STRONG, FAINT = 0.5, 0.1  # contours
LEAST_LENGTH = 10.0  # of borders to judge by, in sides of a superpixel
MOST_MISSED, MOST_INVENTED = 0.25, 0.2  # shares of the strong contours, and of the regions' borders
BORDERS_SLACK = 1.0  # of the neutral strength, before it is the suspect
ROUGH = 0.5  # the share of a layer's variance that no neighbour shares


def truncation_finding(fit: Fit) -> Finding:
    """The last class takes all that the others leave, so it should hold next to nothing."""
    tables = {"truncation": ("region", fit.responsibilities)}
    if fit.category_probs:
        tables["category_truncation"] = ("category", [np.concatenate(fit.class_probs())])
    masses = []
    for setting, (kind, probs) in tables.items():
        mass = max(map(_in_last, probs))
        masses.append(f"the last {kind} holds {mass:.1%} of the superpixels")
        if mass > MOST_IN_LAST:
            fault = f"{masses[-1].capitalize()}."
            return Finding.problem("truncation", fault, Advice.to("raise", setting))
    return Finding("truncation", "ok", f"There is room left: {', and '.join(masses)}.")


def _in_last(probs: np.ndarray) -> float:
    """By the likeliest class, since weak evidence leaves some probability on every class."""
    return float(np.mean(probs.argmax(1) == probs.shape[1] - 1))


def region_findings(fit: Fit, structure: Structure) -> Iterator[Finding]:
    """On the sizes and, if there are any, the contours. Each is of the first image that fails."""
    parts = zip(structure.images, fit.data, fit.responsibilities, strict=True)
    images = [_Regions(structure, *own) for own in parts]
    outlined = [each for each in images if each.scene.graph.contours.any()]
    for check, checked in ((_Regions.sizes, images), (_Regions.contours, outlined)):
        findings = [(each, check(each)) for each in checked]
        failed = [pair for pair in findings if pair[1].status == "problem"]
        for each, finding in (failed or findings)[:1]:
            if len(images) > 1:
                count = f"{len(failed)} of {len(checked)} images fail" if failed else "All pass"
                message = f"{count}. Image {images.index(each)}: {finding.message}"
                finding = replace(finding, message=message)
            yield finding


@dataclass(frozen=True, eq=False)
class _Regions:
    structure: Structure
    image: ImageStructure
    scene: Scene
    probs: np.ndarray  #: (N, T)

    def sizes(self) -> Finding:
        labels, graph = self.probs.argmax(1), self.scene.graph
        largest = np.bincount(labels).max() / len(labels)
        if largest >= MOST_IN_ONE and self._is_structured():
            fault = (
                f"One region has {largest:.0%} of the superpixels, but the image is not uniform."
            )
            return Finding.problem("sizes", fault, self._finer())
        links = graph.adjacency(1.0 * ~self._cuts()) > 0
        specks = int((np.bincount(connected_components(links, directed=False)[1]) == 1).sum())
        alone = f"{specks} of {len(labels)} superpixels have no neighbour in their region."
        if specks > max(MOST_SPECKS * len(labels), FEWEST_SPECKS):
            return Finding.problem("sizes", f"The regions are speckled: {alone}", self._smoother())
        return Finding("sizes", "ok", f"The largest region has {largest:.0%}, and {alone}")

    def contours(self) -> Finding:
        graph, cuts = self.scene.graph, self._cuts()

        def share(part: np.ndarray, whole: np.ndarray) -> float:
            length = graph.relative_lengths @ whole
            return graph.relative_lengths @ (part & whole) / length if length >= LEAST_LENGTH else 0

        missed, invented = (
            share(~cuts, graph.contours > STRONG),
            share(graph.contours < FAINT, cuts),
        )
        inside = f"{missed:.0%} of the strong contours lie inside regions"
        bare = f"{invented:.0%} of the regions' borders follow no contour"
        if invented > MOST_INVENTED:
            return Finding.problem("contours", f"{bare}.", self._coarser())
        if missed > MOST_MISSED:
            return Finding.problem("contours", f"{inside}.", self._finer())
        return Finding("contours", "ok", f"{inside}, and {bare}.")

    def _cuts(self) -> np.ndarray:
        return np.not_equal(*self.probs.argmax(1)[self.scene.graph.edges.T])

    def _is_structured(self) -> bool:
        """Whether it has strong contours, or neighbours much more alike than other pairs are."""
        graph = self.scene.graph
        if graph.relative_lengths @ (graph.contours > STRONG) >= LEAST_LENGTH:
            return True
        visible, sites = visible_rows(self.scene), measured_sites(self.structure, self.image)
        edges = graph.edges[visible[graph.edges].all(1)]
        if not sites or len(edges) < LEAST_LENGTH:
            return False
        tables = [site.value.cpu() for site in sites.values()]
        summary = Summary([x[visible] for x in tables], [n in self.scene.counts for n in sites])
        places = summary(tables).numpy()
        return np.square(np.diff(places[edges])).mean() / 2 < STRUCTURED * places[visible].var()

    def _borders_advice(self, direction: Direction) -> Advice | None:
        """If the model ignores the contours, or leans the other way from the default."""
        if not self.image.borders:
            reason = "=Borders(), if the segments that you want have visible outlines"
            return Advice.to("set", "borders", reason) if self.scene.graph.contours.any() else None
        excess = self.image.borders.prior.declared.neutral - Borders().neutral
        if (excess if direction == "lower" else -excess) > BORDERS_SLACK:
            sentence = (
                f"{direction.capitalize()} inside and between of borders, by {abs(excess):.1f}."
            )
            return Advice("borders", direction, sentence)
        return None

    def _finer(self) -> Advice:
        if _in_last(self.probs) > MOST_IN_LAST:
            return Advice.to("raise", "truncation")
        if advice := self._borders_advice("lower"):
            return advice
        sites = measured_sites(self.structure, self.image).values()
        if any(site.prior.weight != 1 for site in sites):
            return Advice.to("raise", "detail")
        # The data counts in full already, so a prior is what outweighs it.
        name = "appearance" if self.scene.counts else "likelihoods"
        weaker = Advice(name, "lower", f"Lower the concentration of the prior in {name}.")
        return self._spatial_advice() or weaker

    def _coarser(self) -> Advice:
        return self._borders_advice("raise") or Advice.to("lower", "detail")

    def _smoother(self) -> Advice:
        return self._borders_advice("raise") or self._spatial_advice() or self._coarser()

    def _spatial_advice(self) -> Advice | None:
        """If the prior does little to hold neighbours together."""
        if self.image.basis and self.image.basis.noise.mean() > ROUGH:
            sentence = "Raise the reach of the kernel: a larger length_scale, or a smaller decay."
            return Advice("kernel", "raise", sentence)
        if self.image.basis or self.image.borders:
            return None
        if self.image.cuts:
            return Advice("label_terms", "raise", "Raise the strength of Potts in label_terms.")
        return Advice.to("set", "label_terms", "=[Potts()]")
