"""What `dpyseg learn` does."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dpyseg.analysis.evaluation import SUFFIXES, files_by_name
from dpyseg.analysis.label_files import Label
from dpyseg.analysis.metrics import Scores, pool
from dpyseg.api.cli.commands import SUPERPIXELS, model_in
from dpyseg.api.files.damage import FormatError
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.saved_models import save_model
from dpyseg.api.files.writing import check_output, say
from dpyseg.api.fitting import fit
from dpyseg.api.learning import LabelledImage, labelled_images, refit
from dpyseg.api.loading import load
from dpyseg.inference.record import FitWarning
from dpyseg.models import Model
from dpyseg.models.isolation import single_threaded


def learn_files(
    inputs: Sequence[Path],
    truth: Path,
    out: Path,
    void: Sequence[Label],
    model: Path | None,
    superpixels: str,
    pretrained: bool | str,
    seed: int,
) -> int:
    first, pairs = model_in(model), _paired(find_images(inputs), truth)
    check_output(out, [*pairs, *pairs.values()], _holds_model)
    method = SUPERPIXELS[superpixels]()
    labelled = labelled_images(pairs, pairs.values(), method, pretrained, void, seed)
    say(f"learning from {len(labelled)} images")
    learned = refit(first, labelled, seed)
    check_output(out, [], _holds_model)  # again, because the work may have taken minutes
    save_model(learned, out)
    print(f"Learned a model from {len(labelled)} images into {out}. On those images:")
    for name, declared in (("before", first), ("after", learned)):
        covering, pri, vi = _scores(declared, labelled, seed)
        print(f"{name:<6}  covering {covering:.3f}  PRI {pri:.3f}  VI {vi:.3f}")
    return 0


def _paired(images: Mapping[Path, Path], truth: Path) -> dict[Path, Path]:
    """Each image's truth: the file at the same path within its folder, or else of the same name."""
    truths = files_by_name(truth, (*SUFFIXES, ".npy"))
    files = {path.resolve() for path in truths.values()}  # they may lie among the images
    images = {path: own for path, own in images.items() if path.resolve() not in files}
    if not images:
        raise ValueError(f"{truth} holds the images themselves: --truth names their labels")
    if truth.is_file() and len(images) == 1:
        return dict.fromkeys(images, truth)
    owners: dict[Path, Path] = {}
    for path, own in images.items():
        found = truths.get(own.with_suffix("").as_posix()) or truths.get(own.stem)
        if found is None:
            raise ValueError(f"{truth} has no labels named {own.stem} for {path}")
        if owners.setdefault(found, path) != path:
            raise ValueError(f"{found} is the truth of both {owners[found]} and {path}: rename one")
    return {path: found for found, path in owners.items()}


def _scores(model: Model, labelled: Sequence[LabelledImage], seed: int) -> Scores:
    with single_threaded(), warnings.catch_warnings(action="ignore", category=FitWarning):
        return pool(own.scores(fit(model, own.data, seed=seed).assignments[0]) for own in labelled)


def _holds_model(path: Path) -> bool:
    if path.is_file() and not path.is_symlink():
        with suppress(FormatError):
            return isinstance(load(path), Model)
    return False
