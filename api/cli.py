"""The `dpyseg` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

MODELS = ("dpy", "hpy", "multi-image-dpy", "distance-dpy", "thesis-guide")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except ValueError as error:
        print(f"dpyseg: {error}", file=sys.stderr)
    except OSError as error:
        print(
            f"dpyseg: {error.filename or 'cannot write'}: {error.strerror or error}",
            file=sys.stderr,
        )
    except KeyboardInterrupt:
        return 130
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpyseg", description="Segment natural scenes without labels."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    images = argparse.ArgumentParser(add_help=False)
    images.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    images.add_argument(
        "--detail",
        type=float,
        default=0.7,
        help="from about 0.2 (coarse) to 3 (fine); default %(default)s",
    )
    images.add_argument(
        "--superpixels",
        choices=("watershed", "ncut"),
        default="watershed",
        help="ncut is the thesis's preprocessing, which uses no trained weights; default watershed",
    )
    images.add_argument(
        "--seed", type=int, default=0, help="the same seed gives the same result; default 0"
    )

    summary = "segment photographs"
    segment = commands.add_parser("segment", parents=[images], help=summary, description=summary)
    segment.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets labels/, overlays/ and summary.json",
    )
    segment.set_defaults(run=_segment)

    summary = "score label images by covering, PRI and VI"
    evaluate = commands.add_parser("evaluate", help=summary, description=summary)
    evaluate.add_argument("predictions", type=Path, help="a label PNG, or a folder of them")
    evaluate.add_argument(
        "truth", type=Path, help="a BSDS .mat file or label PNG, or a folder of them"
    )
    evaluate.set_defaults(run=_evaluate)

    summary = "fit several models to the same images and rank them"
    compare = commands.add_parser("compare", parents=[images], help=summary, description=summary)
    compare.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=MODELS,
        metavar="NAME",
        help=f"of {', '.join(MODELS)}; default all",
    )
    compare.add_argument("--seeds", type=int, default=3, help="fits of each model; default 3")
    compare.add_argument(
        "--held-out",
        metavar="HISTOGRAM",
        help="rank by predicting this histogram, such as texture, and not by ELBO",
    )
    compare.add_argument("--json", action="store_true", help="print JSON in place of a table")
    compare.set_defaults(run=_compare)
    return parser


def _segment(options: argparse.Namespace) -> int:
    from dpyseg.commands import segment_files

    return segment_files(
        options.images, options.out, options.detail, options.superpixels, options.seed
    )


def _evaluate(options: argparse.Namespace) -> int:
    from dpyseg.analysis.label_files import score_files
    from dpyseg.analysis.metrics import pool

    scores = score_files(options.predictions, options.truth)
    pooled = {name: round(value, 4) for name, value in pool(scores.values())._asdict().items()}
    print(json.dumps({"images": len(scores), **pooled}))
    return 0


def _compare(options: argparse.Namespace) -> int:
    from dpyseg.commands import compare_files

    table = compare_files(
        options.images,
        options.models,
        options.detail,
        options.superpixels,
        options.seed,
        options.seeds,
        options.held_out,
    )
    print(json.dumps(table.records(), indent=2) if options.json else table)
    return 0
