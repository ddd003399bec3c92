"""Nested levels of detail from one fit, against a separate fit at each detail, on BSDS500."""

import numpy as np
from shared import RegionScores, bsds_examples, bsds_parser, timed

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.inference.nested_levels import nested_levels

DETAILS = (0.2, 3.0)


def main() -> None:
    scores, ratios = RegionScores(), []
    distances: dict[float, list[tuple[float, float]]] = {detail: [] for detail in DETAILS}
    for path, people in bsds_examples(bsds_parser(__doc__).parse_args()):
        result, whole = timed(dpyseg.segment, path)
        parts = result.fit, result.assignments, result.labels, result.rgb
        levels, extra = timed(nested_levels, *parts, DETAILS)
        ratios.append(extra / whole)
        scores.add("The fit, at 0.7", result.labels, people)
        for detail, level in zip(DETAILS, levels, strict=True):
            separate = dpyseg.segment(path, detail=detail).labels
            scores.add(f"Nested, {detail:g}", level, people)
            scores.add(f"Separate, {detail:g}", separate, people)
            distances[detail].append(
                (agreement(level, separate).vi, agreement(result.labels, separate).vi)
            )
    scores.print(scores.names)
    for detail, pairs in distances.items():
        nested, own = np.mean(pairs, 0)
        print(f"VI to the separate fit at {detail:g}: {nested:.2f} nested, {own:.2f} from 0.7")
    print(f"The levels take {np.median(ratios):.2f} times as long as segment (median)")


if __name__ == "__main__":
    main()
