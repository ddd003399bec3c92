"""Region scores on BSDS500 for each model of the collection, and for the baselines."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from shared import RegionScores, bsds_examples, bsds_parser, print_table, skimage_normalized_cuts

import dpyseg
from dpyseg.analysis.metrics import achievable_accuracy
from dpyseg.api.segmentation import segments_of
from dpyseg.inference.search.grouping import Evidence
from dpyseg.models import DPY, HPY, SquaredExponential, ThesisDPY
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import NormalizedCuts, Watershed, read_image


def labellings(path: Path, extractor: dpyseg.Extractor) -> Iterator[tuple[str, np.ndarray]]:
    """Each method's labels. Regions are cut into connected segments, as `segment` does."""
    result = dpyseg.segment(path)
    data, scene = result.fit.data, result.fit.data[0]
    yield "`DPY()`, the default", result.labels
    yield "superpixels: watershed", scene.graph.index
    yield "`pretrained=True`", dpyseg.segment(path, pretrained=True).labels
    for layer in (0, 1):
        features = [*Watershed.features, dpyseg.Topics(extractor, layer)]
        fit = dpyseg.fit(DPY(), dpyseg.preprocess(path, features=features))
        yield f"`DPY()` with `Topics` of layer {layer}", dpyseg.Segmentation(fit).labels
    yield "scikit-image `slic` + `cut_normalized`", skimage_normalized_cuts(read_image(path))
    evidence = Evidence.of(structure_of(DPY(), data).images[0])
    clusters = evidence.kmeans(ThesisDPY().truncation, np.random.default_rng(0))
    yield "k-means on the histograms, 5 clusters", scene.paint(segments_of(scene, clusters))
    for name, model in {
        "`HPY()`": HPY(),
        "`HPY(detail=5)`": HPY(detail=5.0),
        "`ThesisDPY()`": ThesisDPY(),
        "`DPY(kernel=SquaredExponential())`": DPY(kernel=SquaredExponential()),
    }.items():
        yield name, dpyseg.Segmentation(dpyseg.fit(model, data)).labels
    result = dpyseg.segment(path, superpixels=NormalizedCuts())
    yield "`DPY()` on normalized-cut superpixels", result.labels
    yield "superpixels: normalized cuts", result.fit.data[0].graph.index


def main() -> None:
    options = bsds_parser(__doc__).parse_args()
    extractor = dpyseg.learn_features(sorted((options.bsds500 / "images/train").glob("*.jpg")))
    table, ceilings = RegionScores(), defaultdict(list)
    for path, people in bsds_examples(options):
        for name, labels in labellings(path, extractor):
            if name.startswith("superpixels"):
                ceilings[name].append(np.mean([achievable_accuracy(labels, p) for p in people]))
            else:
                table.add(name, labels, people)
    table.print(sorted(table.names, key=table.covering))
    print_table(
        ["Method", "Achievable accuracy"],
        ([name, f"{np.mean(values):.3f}"] for name, values in ceilings.items()),
    )


if __name__ == "__main__":
    main()
