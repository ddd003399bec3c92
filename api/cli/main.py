"""The `dpyseg` command. Work is imported only once it is asked for, so that `--help` is quick."""

import argparse
import io
import json
import math
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

COMPARED = ("dpy", "hpy", "multi-image-dpy", "distance-dpy", "thesis-guide")
STUDIED = (*COMPARED, "dirichlet", "matern", "contour", "independent", "poisson", "potts")
EXPORTED = ("coco", "cvat", "label-studio", "geojson")
#: Where a command's work is, if it is not in `commands`.
MODULES = {
    "discover": ".categories",
    "export": ".exporting",
    "features": ".features",
    "label": ".categories",
    "learn": ".learning",
    "study": ".studying",
    "teach": ".categories",
}


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):  # a console may lack the letters of a file's name
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        if command == "evaluate":
            return _evaluate(**options)
        if "stack" in options:
            options["inputs"] = _inputs(
                options["inputs"], options.pop("bands"), options.pop("stack")
            )
        module = import_module(MODULES.get(command, ".commands"), __package__)
        return getattr(module, f"{options.pop('action', command)}_files")(**options)
    except ValueError as error:
        print(f"dpyseg: {error}", file=sys.stderr)
    except OSError as error:
        cause = f"{error.filename or 'cannot write'}: {error.strerror or error}"
        print(f"dpyseg: {cause}", file=sys.stderr)
    except MemoryError:
        print("dpyseg: there is not enough memory", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dpyseg", description="Segment natural scenes without labels.")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    segment = command("segment", "segment images")
    _add_images(segment, out="labels/, overlays/ and summary.json")
    _add_preprocessing(segment, presets=True)
    _add_detail(segment, None)
    _add_model(segment, "the model to fit", "the preset's")
    _add_jobs(segment)
    _add_scheduler(segment)
    _add_device(segment)
    add = segment.add_argument
    least = "the fewest pixels in a segment; by default the evidence decides"
    add("--smallest", type=int, metavar="PIXELS", help=least)
    add("--uncertainty", action="store_true", help="also write boundaries/ and uncertainty/")
    add("--table", action="store_true", help="also write tables/, with a row for each segment")
    nested = "also write levels/: coarser and finer segments that nest with those in labels/"
    add("--levels", type=float, nargs="+", default=(), metavar="DETAIL", help=nested)
    masks = (
        "leave out the pixels that are black or transparent in this image, or in the image of "
        "the same name in this folder"
    )
    add("--mask", type=Path, metavar="FILE_OR_FOLDER", help=masks)
    scribbles = "scribbles that spread: one PNG for all images, or a folder named as the images are"
    add("--markers", type=Path, metavar="FILE_OR_FOLDER", help=scribbles)
    add("--exhaustive", action="store_true", help="the markers name everything: add no segments")

    command("presets", "print what each preset declares")

    learn = command("learn", "refit the model's settings to labelled images")
    _add_images(learn)
    add = learn.add_argument
    _add_truth(learn, required=True)
    add("--out", type=Path, required=True, metavar="FILE", help="gets the model")
    _add_void(learn)
    _add_model(learn, "the model to start from")
    _add_preprocessing(learn)

    collection = "labels/, cover.csv, report.html, summary.json, model.npz and cache/"
    renaming = "names of the categories, as in '3 sky'; those with the same name are merged"
    discover = command("discover", "find the categories that photographs share")
    _add_images(discover, out=collection)
    _add_preprocessing(discover, presets=True)
    add = discover.add_argument
    add("--model", choices=("dpy", "hpy"), default="dpy", help="default %(default)s")
    add("--breadth", type=float, help="from 0.02 (many categories) to 0.5 (few); default 0.2")
    add("--names", type=Path, metavar="FILE", help=renaming)
    _add_jobs(discover)
    _add_scheduler(discover)

    teach = command("teach", "label photographs with classes that are marked on a few of them")
    _add_images(teach, out=collection)
    add = teach.add_argument
    marks = "PNGs of scribbles, named as their images are: an id or a colour for each class"
    add("--markers", type=Path, required=True, metavar="FOLDER", help=marks)
    classes = "names of the classes, one a line, as in 'sky', '3 sky' or '#ff0000 sky'"
    add("--names", type=Path, metavar="FILE", help=classes)
    _add_preprocessing(teach, presets=True)
    _add_jobs(teach)
    _add_scheduler(teach)

    label = command("label", "label new photographs with discovered or taught classes")
    label.add_argument("model", type=Path, help="the model.npz that discover or teach wrote")
    _add_images(label, out="labels/, overlays/, cover.csv and summary.json")
    label.add_argument("--names", type=Path, metavar="FILE", help=renaming)
    _add_jobs(label)

    _add_export(command("export", "write an output folder's labels for other tools"))

    compare = command("compare", "fit several models to the same photographs and rank them")
    _add_images(compare)
    _add_preprocessing(compare)
    _add_detail(compare, 0.7)
    _add_device(compare)
    add = compare.add_argument
    known = f"of {', '.join(COMPARED)}; default all"
    add("--models", nargs="+", choices=COMPARED, default=COMPARED, metavar="NAME", help=known)
    add("--seeds", type=int, default=3, help="fits of each model; default %(default)s")
    add("--held-out", metavar="HISTOGRAM", help="rank by predicting this, such as texture")
    add("--json", action="store_true", dest="as_json", help="print JSON in place of a table")

    _add_study(command("study", "compare variants over many photographs and seeds"))
    _add_features(command("features", "describe photographs by layers of topics"))

    evaluate = command("evaluate", "score label images against human segmentations")
    add = evaluate.add_argument
    add("predictions", type=Path, help="a label PNG, or a folder of them")
    add("truth", type=Path, help="a BSDS .mat file or label PNG, or a folder of them")
    _add_void(evaluate)
    return parser


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="an output folder that has labels/")
    add("--out", type=Path, required=True, metavar="FILE", help="a .json, .zip (cvat) or .geojson")
    formats = (
        "COCO JSON, palette PNGs with a label map, Label Studio's tasks, or polygons in longitude "
        "and latitude; default coco, or geojson for a .geojson file"
    )
    add("--format", choices=EXPORTED, help=formats)
    add("--polygons", action="store_true", help="for coco, polygons in place of run lengths")
    levels = "in place of labels/, these of the levels that segment --levels wrote, or all"
    add("--levels", type=_level, nargs="+", metavar="DETAIL", help=levels)
    served = "for label-studio, what its addresses of the images begin with, before their paths"
    add("--image-root", metavar="URL", help=served)


def _level(text: str) -> float | str:
    try:
        return text if text == "all" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is neither a number nor all") from None


def _add_study(parser: argparse.ArgumentParser) -> None:
    _add_images(parser, out="fits.csv, differences.csv, report.html, summary.json and cache/")
    add = parser.add_argument
    known = (
        f"of {', '.join(STUDIED)}, or files from dpyseg learn or dpyseg.save_model; "
        "NAME=FILE gives one a name; default %(default)s"
    )
    usual = ["dpy", "dirichlet", "matern", "independent"]
    add("--models", nargs="+", default=usual, metavar="NAME_OR_FILE", help=known)
    add("--baseline", metavar="NAME", help="set the others against this; default the best")
    add("--seeds", type=int, default=3, help="fits of each model to each image; default 3")
    add("--held-out", metavar="HISTOGRAM", help="also score the prediction of this, such as colour")
    _add_truth(parser, required=False)
    _add_void(parser)
    add("--no-borders", action="store_true", help="let no model observe the contours")
    _add_detail(parser, None)
    _add_preprocessing(parser)
    add("--jobs", type=int, help="local processes; default one a core")
    _add_scheduler(parser)


def _add_features(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action", metavar="ACTION")
    fit = actions.add_parser("fit", help="learn topics from photographs")
    _add_images(fit, bands=False)
    add = fit.add_argument
    add("--out", type=Path, required=True, metavar="MODEL", help="the file to write")
    layers = "for each layer, from the bottom up; default 128 128"
    add("--topics", type=int, nargs="+", default=(128, 128), metavar="COUNT", help=layers)
    add("--method", choices=("svi", "gibbs", "feed-forward"), default="svi", help="default svi")
    add("--steps", type=int, help="default 60, or 20 Gibbs sweeps")
    add("--seed", type=int, default=0, help="the same seed gives the same result; default 0")
    _add_device(fit)

    extract = actions.add_parser("extract", help="write a row of features for each photograph")
    add = extract.add_argument
    add("model", type=Path, help="the file that features fit wrote")
    _add_images(extract, bands=False)
    add("--out", type=Path, required=True, metavar="FILE.npz", help="gets features and paths")
    add("--step", type=int, help="2 is four times as fast, and less accurate; default as saved")
    _add_device(extract)


def _add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, help="local processes; default one a core, up to 8")


def _add_scheduler(parser: argparse.ArgumentParser) -> None:
    cluster = "a Dask scheduler whose workers see the same files"
    parser.add_argument("--scheduler", dest="client", metavar="ADDRESS", help=cluster)


def _add_truth(parser: argparse.ArgumentParser, required: bool) -> None:
    truths = "label PNGs, .npy arrays or BSDS .mat files, named as the images are"
    parser.add_argument("--truth", type=Path, required=required, metavar="FOLDER", help=truths)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="such as cuda; default %(default)s")


def _add_images(
    parser: argparse.ArgumentParser, out: str | None = None, bands: bool = True
) -> None:
    images = "image files, or folders that are searched with their subfolders"
    parser.add_argument("inputs", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER", help=images)
    if out:
        parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=f"gets {out}")
    if bands:
        chosen = (
            "the bands to use, by number from 1 or by name, as in 2-5,7; all includes one that is "
            "tagged as alpha; show=4,3,2 names those to show; can be repeated"
        )
        parser.add_argument("--bands", action="append", default=[], metavar="LIST", help=chosen)
        one_scene = "the files given, or those in each folder given, are the bands of one scene"
        parser.add_argument("--stack", action="store_true", help=one_scene)


def _inputs(paths: Sequence[Path], bands: Sequence[str], stack: bool) -> Sequence[Path]:
    from dpyseg.api.files.sources import Inputs

    return Inputs.of(paths, bands, stack)


def _working_size(text: str) -> int | str:
    if not (text == "full" or re.fullmatch(r"[0-9]+(x[0-9]+)?", text)):
        raise argparse.ArgumentTypeError(f"{text} is none of 500000, 800x600 and full")
    return text if text == "full" else math.prod(map(int, text.split("x")))


def _add_preprocessing(parser: argparse.ArgumentParser, presets: bool = False) -> None:
    add = parser.add_argument
    if presets:
        kinds = "the kind of image; default photo for grey and colour, and bands for any other"
        add("--preset", choices=("photo", "bands", "texture"), help=kinds)
        size = "shrink images to so many pixels, as in 800x600, or full; default the preset's"
        add("--working-size", type=_working_size, metavar="PIXELS", help=size)
    usual, names = None if presets else "watershed", ("watershed", "ncut", "steps", "texture")
    methods = (
        "watershed follows the network, ncut is the thesis's method, and steps and texture are "
        f"those of the presets bands and texture; default {usual or "the preset's"}"
    )
    add("--superpixels", choices=names, default=usual, help=methods)
    add("--pretrained", action="store_true", help="use facebook/dinov2-small: slower, and better")
    other = "add the visual words of another vision transformer"
    add("--pretrained-model", metavar="NAME_OR_FOLDER", dest="pretrained", help=other)
    add("--seed", type=int, default=0, help="the same seed gives the same result; default 0")


def _add_detail(parser: argparse.ArgumentParser, default: float | None) -> None:
    fallback = default or "the model's, which for photographs is 0.7"
    scale = f"from about 0.2 (coarse) to 3 (fine); default {fallback}"
    parser.add_argument("--detail", type=float, default=default, help=scale)


def _add_model(parser: argparse.ArgumentParser, role: str, usual: str = "DPY()") -> None:
    origin = f"{role}, from dpyseg learn or dpyseg.save_model; default {usual}"
    parser.add_argument("--model", type=Path, metavar="FILE", help=origin)


def _add_void(parser: argparse.ArgumentParser) -> None:
    void = "leave out the pixels whose truth is this id, or this colour as R,G,B; can be repeated"
    parser.add_argument("--void", type=_void, action="append", default=[], metavar="ID", help=void)


def _void(text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if len(parts) not in (1, 3) or not all(part.removeprefix("-").isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text} is neither an id nor a colour such as 0,0,255")
    return tuple(map(int, parts))


def _evaluate(predictions: Path, truth: Path, void: Sequence[tuple[int, ...]]) -> int:
    from dpyseg.analysis.evaluation import score_files
    from dpyseg.analysis.metrics import pool

    scores, scored = score_files(predictions, truth, void)
    pooled = {name: round(value, 4) for name, value in pool(scores.values())._asdict().items()}
    if scored < 1:
        pooled["scored"] = min(round(scored, 4), 0.9999)
    print(json.dumps({"images": len(scores), **pooled}))
    return 0
