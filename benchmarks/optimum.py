"""Whether a higher ELBO means better segments, over nine starts on each image of BSDS500."""

from pathlib import Path

import numpy as np
from accuracy import mean_embeddings
from scipy.stats import spearmanr
from shared import RegionScores, bsds_examples, bsds_parser

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.models import DPY, HPY
from dpyseg.preprocessing.superpixels.merging import (
    SMALL_SHARE,
    connected_segments,
    merge_by_contour,
)

MERGE_THRESHOLDS, EMBEDDING_WEIGHT = (0.35, 0.45, 0.55, 0.65, 0.75), 0.3
CONTOUR_THRESHOLDS = (0.23, 0.36)


def nine_fits(path: Path) -> list[dpyseg.Segmentation]:
    """The default first. Then from appearance, from the no-model baseline, and from contours."""
    model, data = DPY(), dpyseg.preprocess(path)
    graph = data[0].graph
    cuts = merge_by_contour(graph, MERGE_THRESHOLDS, EMBEDDING_WEIGHT * mean_embeddings(data))
    cuts += merge_by_contour(graph, CONTOUR_THRESHOLDS)
    starts = [connected_segments(graph, cut, SMALL_SHARE, model.truncation) for cut in cuts]
    inits = [None, "appearance", *starts]
    return [dpyseg.Segmentation(dpyseg.fit(model, data, init=init)) for init in inits]


def main() -> None:
    scores, correlations, regions = RegionScores(), [], []
    for path, people in bsds_examples(bsds_parser(__doc__).parse_args()):
        results = nine_fits(path)
        elbos = [result.fit.elbo for result in results]
        coverings = [np.mean([agreement(r.labels, p).covering for p in people]) for r in results]
        correlations.append(spearmanr(elbos, coverings).statistic)
        scores.add("The default", results[0].labels, people)
        scores.add("The best ELBO of the nine", results[np.argmax(elbos)].labels, people)
        scores.add("The truth chooses among the nine", results[np.argmax(coverings)].labels, people)
        regions.append(len(np.unique(dpyseg.fit(HPY(), results[0].fit.data).assignments[0])))
    scores.print(scores.names)
    print(f"Mean rank correlation of ELBO and covering: {np.nanmean(correlations):.2f}")
    print(f"HPY() finds several regions in {np.mean(np.array(regions) > 1):.0%} of the images")


if __name__ == "__main__":
    main()
