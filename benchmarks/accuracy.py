"""Region scores on BSDS500 for each model of the collection, and for the baselines."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from shared import bsds_images, bsds_parser, print_table, skimage_normalized_cuts
from tqdm import tqdm

import dpyseg
from dpyseg.analysis.label_files import read_segmentations
from dpyseg.analysis.metrics import achievable_accuracy, agreement, pool
from dpyseg.inference.grouping import Evidence
from dpyseg.inference.starts import contour_starts
from dpyseg.models import DPY, HPY, SquaredExponential, ThesisDPY
from dpyseg.models.reading import structure_of
from dpyseg.preprocessing import NormalizedCuts, Watershed, read_image
from dpyseg.segmenting import segments_of

THRESHOLDS = tuple(np.round(np.arange(0.16, 0.51, 0.02), 2))
DEFAULT = "`DPY()`, the default"


def labellings(path: Path, extractor: dpyseg.Extractor | None) -> Iterator[tuple[str, np.ndarray]]:
    """Each method's labels. Regions are cut into connected segments, as `segment` does."""
    result = dpyseg.segment(path)
    data, scene = result.fit.data, result.fit.data[0]
    yield DEFAULT, result.labels
    yield "superpixels: watershed", scene.graph.index
    for threshold, labels in zip(
        THRESHOLDS, contour_starts(scene.graph, DPY().truncation, THRESHOLDS), strict=True
    ):
        yield f"starts alone, cut at {threshold}", scene.paint(labels)
    if extractor is None:
        return
    for layer in (0, 1):
        topical = dpyseg.preprocess(
            path, features=[*Watershed.features, dpyseg.Topics(extractor, layer)]
        )
        yield (
            f"`DPY()` with `Topics` of layer {layer}",
            dpyseg.Segmentation(dpyseg.fit(DPY(), topical)).labels,
        )
    yield "scikit-image `slic` + `cut_normalized`", skimage_normalized_cuts(read_image(path))
    clusters = Evidence.of(structure_of(DPY(), data).images[0]).kmeans(
        ThesisDPY().truncation, np.random.default_rng(0)
    )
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
    parser = bsds_parser(__doc__)
    parser.add_argument(
        "--default-only", action="store_true", help="only the default model and its starts"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    scores, segments, ceilings = defaultdict(list), defaultdict(list), defaultdict(list)
    training = sorted((options.bsds500 / "images/train").glob("*.jpg"))
    extractor = None if options.default_only else dpyseg.learn_features(training)
    for path in tqdm(bsds_images(options), mininterval=10):
        people = read_segmentations(
            options.bsds500 / "groundTruth" / options.split / f"{path.stem}.mat"
        )
        for name, labels in labellings(path, extractor):
            segments[name].append(len(np.unique(labels)))
            if name.startswith("superpixels"):
                ceilings[name].append(
                    np.mean([achievable_accuracy(labels, person) for person in people])
                )
            else:
                scores[name].append([agreement(labels, person) for person in people])

    pooled = {name: pool(images) for name, images in scores.items()}
    starts = sorted(
        (name for name in pooled if name.startswith("starts")),
        key=lambda name: pooled[name].covering,
    )
    names = sorted(pooled.keys() - starts[:-1], key=lambda name: pooled[name].covering)
    print_table(
        ["Method", "Covering", "PRI", "VI", "Segments"],
        (
            [name, *(f"{score:.3f}" for score in pooled[name]), f"{np.mean(segments[name]):.1f}"]
            for name in names
        ),
    )
    print_table(
        ["Method", "Achievable accuracy", "Count"],
        (
            [name, f"{np.mean(values):.3f}", f"{np.mean(segments[name]):.0f}"]
            for name, values in ceilings.items()
        ),
    )


if __name__ == "__main__":
    main()
