"""Reading label images and human segmentations, and scoring folders of them."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from dpyseg.analysis.metrics import Scores, agreement

SUFFIXES = (".png", ".mat")


def read_segmentations(path: Path) -> list[np.ndarray]:
    """Each person's segmentation in a BSDS `.mat` file, or the one in a label PNG."""
    try:
        if path.suffix.lower() == ".mat":
            with path.open("rb") as file:
                return [person["Segmentation"][0, 0] for person in loadmat(file)["groundTruth"][0]]
        with Image.open(path) as image:
            pixels = np.asarray(image)
    except (KeyError, IndexError) as error:
        raise ValueError(f"{path}: not a BSDS file, with a groundTruth of Segmentations") from error
    except (OSError, ValueError, SyntaxError, MatReadError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    # In a colour image, each colour is a segment.
    return [pixels if pixels.ndim == 2 else pixels @ 256 ** np.arange(pixels.shape[2])]


def score_files(predictions: Path, truth: Path) -> dict[str, list[Scores]]:
    """For each truth file, the scores of the prediction with its name against each person.

    Either argument is a file or a folder. The output folder of `dpyseg segment` will do.
    """
    if (predictions / "labels").is_dir():
        predictions /= "labels"
    guesses, truths = _by_name(predictions, (".png",)), _by_name(truth, SUFFIXES)
    if predictions.is_file() and truth.is_file():
        guesses = dict.fromkeys(truths, predictions)
    missing = [name for name in truths if name not in guesses]
    if missing:
        raise ValueError(
            f"{predictions} has no labels for {len(missing)} of the {len(truths)} truth files, "
            f"such as {truths[missing[0]]}"
        )
    scores = {}
    for name, path in truths.items():
        labels, people = read_segmentations(guesses[name])[0], read_segmentations(path)
        if any(person.shape != labels.shape for person in people):
            raise ValueError(
                f"{guesses[name]} has shape {labels.shape}, and {path} {people[0].shape}"
            )
        scores[name] = [agreement(labels, person) for person in people]
    return scores


def _by_name(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    if not path.exists():
        raise ValueError(f"{path}: no such file or folder")
    if path.is_file():
        return {path.stem: path}
    found: dict[str, Path] = {}
    for file in sorted(path.rglob("*")):
        if file.suffix.lower() in suffixes and not file.name.startswith("."):
            name = file.relative_to(path).with_suffix("").as_posix()
            if found.setdefault(name, file) != file:
                raise ValueError(f"{found[name]} and {file} have the same name: remove one")
    if not found:
        raise ValueError(f"{path}: no {' or '.join(suffixes)} files")
    return found
