"""Save one small file of each kind with a released dpyseg, beside the results that it gives.

Run this once for each format version, with that release installed:

    python tests/released/make.py tests/released/format-1

`tests/test_released.py` asks the present code for the same results.
"""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import dpyseg
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY, HPY, RLDA, Learned, Matern, MultiImageDPY
from dpyseg.preprocessing import Colour, Corpus, NormalizedCuts, Texture, Watershed

PHOTOS = ["photos/chelsea.png", "photos/coffee.png"]
NEW_PHOTO = "photos/rocket.png"


def results(saved):
    """What a user can get from a loaded file, as arrays by name."""
    if isinstance(saved, dpyseg.Extractor):
        return {"features": saved(NEW_PHOTO)}
    if isinstance(saved, dpyseg.Collection):
        return {"labels": saved.label(NEW_PHOTO)}
    found = {"elbo": saved.elbo, "history": saved.history, "terms": list(saved.terms.values())}
    found |= {"declared": repr(saved.declared), "starts": saved.start_elbos}
    found |= {f"sum of {name}": value.sum().item() for name, value in saved.params.items()}
    if isinstance(saved, dpyseg.TopicFit):
        return found | {"mixtures": saved.mixtures(), "features": saved.extractor(NEW_PHOTO)}
    found["labels"] = saved.labels[-1]
    if saved.category_probs:
        found |= {"categories": saved.categories[-1], "new": saved.collection.label(NEW_PHOTO)}
    return found


def save_all():
    Path("photos").mkdir()
    for path in [*PHOTOS, NEW_PHOTO]:
        photo = Image.fromarray(getattr(skimage.data, Path(path).stem)())
        photo.resize((72, 48), Image.Resampling.LANCZOS).save(path)

    few = {"superpixels": Watershed(40), "features": [Colour(8), Texture(4)]}
    mask = np.hypot(*(np.indices((48, 72)) - 30)) < 34
    masked = dpyseg.preprocess(PHOTOS[0], mask=mask, superpixels=Watershed(40))
    both = dpyseg.preprocess(PHOTOS, **few)
    cut = dpyseg.preprocess(PHOTOS, superpixels=NormalizedCuts(30))
    settings = {"truncation": 5, "detail": 6.0}
    shared = settings | {"category_truncation": 5}
    kernel = Matern(Learned(0.3), rank=6)
    sift = dpyseg.preprocessing.DenseSIFT(groups=(2,))
    for name, saved in {
        "dpy-masked": dpyseg.fit(DPY(**settings), masked),
        "dpy-learned": dpyseg.fit(DPY(kernel=kernel, **settings), both),
        "dpy-thesis-guide": dpyseg.fit(DPY(**settings), cut, guide=ThesisGuide),
        "hpy": dpyseg.fit(HPY(**shared), both),
        "multi-image-dpy": dpyseg.fit(MultiImageDPY(**shared), both),
        "rlda": dpyseg.fit(RLDA((4, 3)), Corpus.of(PHOTOS, sift, documents=12), steps=10),
        "extractor": dpyseg.learn_features(PHOTOS, topics=(4, 3), steps=5),
        "extractor-flda": dpyseg.learn_features(PHOTOS, topics=(4, 3), method="feed-forward"),
    }.items():
        saved.save(f"{name}.npz")

    for arguments in (
        ["segment", *PHOTOS, "--uncertainty", "--out", "segmented"],
        ["discover", *PHOTOS, "--breadth", "0.02", "--out", "discovered"],
        ["label", "discovered/model.npz", NEW_PHOTO, "--out", "labelled"],
    ):
        subprocess.run([Path(sys.executable).with_name("dpyseg"), *arguments], check=True)
    shutil.rmtree("discovered/cache")
    for summary in Path().glob("*/summary.json"):  # name no folder of the machine that ran this
        summary.write_text(summary.read_text().replace(str(Path.cwd()), "/pictures"))

    expected = {
        f"{path.as_posix()}: {name}": value
        for path in sorted(Path().rglob("*.npz"))
        for name, value in results(dpyseg.load(path)).items()
    }
    np.savez_compressed("expected.npz", **expected)


if __name__ == "__main__":
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    save_all()
