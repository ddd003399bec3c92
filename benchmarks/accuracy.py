"""Region scores on BSDS500 for each model of the collection, and for the baselines."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from shared import RegionScores, bsds_examples, bsds_parser, print_table, skimage_normalized_cuts
from skimage.segmentation import felzenszwalb

import dpyseg
from dpyseg.analysis.metrics import achievable_accuracy
from dpyseg.api.segmentation import segments_of
from dpyseg.inference.search.grouping import Evidence
from dpyseg.models import DPY, HPY, SquaredExponential, ThesisDPY
from dpyseg.models.kernels.contours import ContourKernel
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Embedding, NormalizedCuts, Watershed, read_image
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.superpixels.merging import merge_by_contour

Labellings = Iterator[tuple[str, np.ndarray]]

# Each of these baselines runs on a grid of settings, and only its best covering is printed.
NO_MODEL = "No model: greedy merging", "No model, with `pretrained=True`"
FELZENSZWALB = "scikit-image `felzenszwalb`"
EMBEDDING_WEIGHTS = (0.1, 0.2, 0.3, 0.5)
MERGE_THRESHOLDS = tuple(percent / 100 for percent in range(30, 81, 5))
SCALES, SIGMAS, MIN_SIZES = (300, 500, 700), (0.6, 0.8, 1.2), (500, 1500, 3000)


def mean_embeddings(data: Data) -> np.ndarray:
    """(N, D): each superpixel's mean embedding, as exactly as the model is given it."""
    if "mean_embedding" in data[0].values:
        return data[0].values["mean_embedding"].numpy()
    assert data.vocabulary
    counts = data[0].counts["embedding"].numpy()
    return counts / counts.sum(1, keepdims=True) @ data.vocabulary.centres["embedding"]


def no_model_rows(path: Path, pretrained: bool = False) -> Labellings:
    """The default's superpixels, contours and embedding, merged across the weakest borders."""
    data = dpyseg.preprocess(path, features=[Embedding()], pretrained=pretrained)
    scene, embedding = data[0], mean_embeddings(data)
    for weight in EMBEDDING_WEIGHTS:
        cuts = merge_by_contour(scene.graph, MERGE_THRESHOLDS, weight * embedding)
        for threshold, regions in zip(MERGE_THRESHOLDS, cuts, strict=True):
            name = f"{NO_MODEL[pretrained]} (weight {weight}, threshold {threshold})"
            yield name, scene.paint(segments_of(scene, regions))


def pretrained_rows(path: Path) -> Labellings:
    yield "`pretrained=True`", dpyseg.segment(path, pretrained=True).labels
    yield from no_model_rows(path, pretrained=True)


def felzenszwalb_rows(path: Path) -> Labellings:
    rgb = read_image(path)
    for scale, sigma, min_size in product(SCALES, SIGMAS, MIN_SIZES):
        name = f"{FELZENSZWALB} (scale {scale}, sigma {sigma}, min_size {min_size})"
        yield name, felzenszwalb(rgb, scale, sigma, min_size)


def normalized_cuts_rows(path: Path) -> Labellings:
    yield "scikit-image `slic` + `cut_normalized`", skimage_normalized_cuts(read_image(path))


def model_rows(path: Path, extractor: dpyseg.Extractor) -> Labellings:
    """Each model's labels, and those of the baselines that are not tuned.

    Regions are cut into connected segments, as `segment` does.
    """
    result = dpyseg.segment(path)
    data, scene = result.fit.data, result.fit.data[0]
    yield "`DPY()`, the default", result.labels
    yield "superpixels: watershed", scene.graph.index
    for layer in (0, 1):
        features = [*Watershed.features, dpyseg.Topics(extractor, layer)]
        fit = dpyseg.fit(DPY(), dpyseg.preprocess(path, features=features))
        yield f"`DPY()` with `Topics` of layer {layer}", dpyseg.Segmentation(fit).labels
    evidence = Evidence.of(structure_of(DPY(feature_weights=()), data).images[0])
    clusters = evidence.kmeans(ThesisDPY().truncation, np.random.default_rng(0))
    yield "k-means on the histograms, 5 clusters", scene.paint(segments_of(scene, clusters))
    for name, model in {
        "`HPY()`": HPY(),
        "`ContourKernel`, with no borders and equal weights": DPY(
            kernel=ContourKernel(), borders=None, feature_weights=()
        ),
        "`ThesisDPY()`": ThesisDPY(),
        "`DPY(kernel=SquaredExponential())`": DPY(kernel=SquaredExponential()),
    }.items():
        yield name, dpyseg.Segmentation(dpyseg.fit(model, data)).labels
    result = dpyseg.segment(path, superpixels=NormalizedCuts())
    yield "`DPY()` on normalized-cut superpixels", result.labels
    yield "superpixels: normalized cuts", result.fit.data[0].graph.index


def main() -> None:
    parser = bsds_parser(__doc__)
    groups = ("models", "no-model", "pretrained", "felzenszwalb", "normalized-cuts")
    parser.add_argument(
        "--rows", nargs="+", choices=groups, default=groups, help="the groups of rows to measure"
    )
    options = parser.parse_args()
    methods: list[Callable[[Path], Labellings]] = []
    if "models" in options.rows:
        extractor = dpyseg.learn_features(sorted((options.bsds500 / "images/train").glob("*.jpg")))
        methods.append(partial(model_rows, extractor=extractor))
    if "no-model" in options.rows:
        methods.append(no_model_rows)
    if "pretrained" in options.rows:
        methods.append(pretrained_rows)
    if "felzenszwalb" in options.rows:
        methods.append(felzenszwalb_rows)
    if "normalized-cuts" in options.rows:
        methods.append(normalized_cuts_rows)

    table, ceilings = RegionScores(), defaultdict(list)
    for path, people in bsds_examples(options):
        for name, labels in (row for method in methods for row in method(path)):
            if name.startswith("superpixels"):
                ceilings[name].append(np.mean([achievable_accuracy(labels, p) for p in people]))
            else:
                table.add(name, labels, people)
    for baseline in (*NO_MODEL, FELZENSZWALB):
        table.keep_best(baseline)
    table.print(sorted(table.names, key=table.covering))
    if ceilings:
        print_table(
            ["Method", "Achievable accuracy"],
            ([name, f"{np.mean(values):.3f}"] for name, values in ceilings.items()),
        )


if __name__ == "__main__":
    main()
