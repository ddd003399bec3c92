"""What `dpyseg learn` does."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from dpyseg.analysis.label_files import Label
from dpyseg.analysis.metrics import Scores, pool
from dpyseg.api.cli.commands import SUPERPIXELS, model_in
from dpyseg.api.files.damage import FormatError
from dpyseg.api.files.finding import find_images, paired_truths
from dpyseg.api.files.saved_models import save_model
from dpyseg.api.files.sources import files_in
from dpyseg.api.files.writing import check_output, say
from dpyseg.api.fitting import fit
from dpyseg.api.learning import LabelledImage, labelled_images, refit
from dpyseg.api.loading import load
from dpyseg.api.segmentation import Segmentation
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
    first, pairs = model_in(model), paired_truths(find_images(inputs), truth)
    check_output(out, [*chain(*map(files_in, pairs)), *pairs.values()], _holds_model)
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


def _scores(model: Model, labelled: Sequence[LabelledImage], seed: int) -> Scores:
    with single_threaded(), warnings.catch_warnings(action="ignore", category=FitWarning):
        found = (Segmentation(fit(model, own.data, seed=seed)).assignments for own in labelled)
        return pool(map(LabelledImage.scores, labelled, found, strict=True))


def _holds_model(path: Path) -> bool:
    if path.is_file() and not path.is_symlink():
        with suppress(FormatError):
            return isinstance(load(path), Model)
    return False
