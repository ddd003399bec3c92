"""Scoring folders of label images against human segmentations."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpyseg.analysis.label_files import Label, is_own_geotiff, read_labellings
from dpyseg.analysis.metrics import Scores, agreement

SUFFIXES = (".png", ".mat")


class Evaluation(NamedTuple):
    scores: dict[str, list[Scores]]  #: for each image, against each person
    #: The share of the truth's pixels that the scores cover. Hiding hard pixels raises a score.
    scored: float


def read_segmentations(path: Path) -> list[np.ndarray]:
    """The ids of each segmentation in a file, with no pixels left out."""
    return [labelling.ids for labelling in read_labellings(path)]


def score_files(predictions: Path, truth: Path, void: Sequence[Label] = ()) -> Evaluation:
    """Score each truth file against the prediction with its name.

    Either path is a file or a folder. The output folder of `dpyseg segment` will do. Pixels are
    left out if their truth is in `void`, or if either side is NaN, fully transparent or dpyseg's
    "no segment" there.
    """
    if (predictions / "labels").is_dir():
        predictions /= "labels"
    guesses, truths = files_by_name(predictions, (".png",)), files_by_name(truth, SUFFIXES)
    if predictions.is_file() and truth.is_file():
        guesses = dict.fromkeys(truths, predictions)
    missing = [name for name in truths if name not in guesses]
    if missing:
        raise ValueError(
            f"{predictions} has no labels for {len(missing)} of the {len(truths)} truth files, "
            f"such as {truths[missing[0]]}"
        )
    scores: dict[str, list[Scores]] = {}
    shares = []
    for name, path in truths.items():
        guess, *others = read_labellings(guesses[name])
        if others:
            raise ValueError(
                f"{guesses[name]} holds {len(others) + 1} segmentations, and a prediction is one: "
                "give the predictions first, and then the truth"
            )
        for person in read_labellings(path, void):
            if person.ids.shape != guess.ids.shape:
                raise ValueError(
                    f"{guesses[name]} has shape {guess.ids.shape}, and {path} {person.ids.shape}"
                )
            both = guess.labelled & person.labelled
            shares.append(both.mean())
            if both.any():
                scores.setdefault(name, []).append(agreement(guess.ids[both], person.ids[both]))
            elif person.labelled.any():
                raise ValueError(f"{guesses[name]} has no segment at any pixel that {path} labels")
    if not scores:
        raise ValueError(f"{truth}: every pixel is void")
    return Evaluation(scores, float(np.mean(shares)))


def files_by_name(path: Path, suffixes: tuple[str, ...], kind: str = "") -> dict[str, Path]:
    """A file, or those in a folder, by their paths within it without the suffix.

    `kind` is what a message calls such files, if their suffixes are too many to list.
    """
    if not path.exists():
        raise ValueError(f"{path}: no such file or folder")
    if path.is_file():
        return {path.stem: path}
    found: dict[str, Path] = {}
    for file in sorted(path.rglob("*")):
        if file.suffix.lower() in suffixes and not file.name.startswith("."):
            if file.suffix == ".tif" and file.with_suffix(".png").exists() and is_own_geotiff(file):
                continue  # the same labels again
            name = file.relative_to(path).with_suffix("").as_posix()
            if found.setdefault(name, file) != file:
                raise ValueError(f"{found[name]} and {file} have the same name: remove one")
    if not found:
        raise ValueError(f"{path}: no {kind or ' or '.join(suffixes) + ' files'}")
    return found
