"""What each part of `segment` contributes, and what it would gain by knowing the truth.

The truth is the first person's segmentation, and such rows are scored against everyone.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from shared import RegionScores, bsds_examples, bsds_parser

import dpyseg
from dpyseg.models import DPY
from dpyseg.preprocessing import Data
from dpyseg.preprocessing.superpixels.merging import by_area


def fitted(data: Data, model: DPY = DPY(), **options: Any) -> np.ndarray:
    return dpyseg.Segmentation(dpyseg.fit(model, data, **options)).labels


def labellings(data: Data, truth: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    scene, graph, most = data[0], data[0].graph, DPY().truncation
    yield "Without the borders", fitted(data, DPY(borders=None))
    for name in scene.counts:
        others = [other for other in scene.counts if other != name]
        yield f"Without the {name} histogram", fitted(data, DPY(histograms=others))

    overlaps = np.zeros((len(graph), truth.max() + 1), int)
    np.add.at(overlaps, (graph.index, truth), 1)
    true = by_area(overlaps.argmax(1), graph.areas).clip(max=most - 1)
    crossing = true[graph.edges[:, 0]] != true[graph.edges[:, 1]]
    contoured = replace(scene, graph=replace(graph, contours=np.where(crossing, 0.7, 0.03)))
    words = {"truth": np.eye(most)[true] * graph.areas[:, None]}
    yield "The truth as the start", fitted(data, init=true)
    yield "The truth as a fourth histogram", fitted(data.with_counts([{**scene.counts, **words}]))
    yield "The truth as the contours", fitted(Data([contoured]))
    yield "The truth on the superpixels", scene.paint(true)
    yield "The truth itself", truth


def main() -> None:
    table = RegionScores()
    for path, people in bsds_examples(bsds_parser(__doc__).parse_args()):
        for name, labels in labellings(dpyseg.preprocess(path), people[0]):
            table.add(name, labels, people)
    table.print(table.names)


if __name__ == "__main__":
    main()
