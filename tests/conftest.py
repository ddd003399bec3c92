import pyro
import pytest
import skimage.data
import torch
from PIL import Image
from planted import landscape

import dpyseg


@pytest.fixture(autouse=True)
def _own_pyro_state():
    torch.manual_seed(0)
    with pyro.get_param_store().scope(), pyro.validation_enabled():
        yield


@pytest.fixture(scope="session")
def photo():
    return skimage.data.coffee()[::3, ::3].copy()


@pytest.fixture(scope="session")
def photo_data(photo):
    return dpyseg.preprocess(photo, superpixels=dpyseg.preprocessing.Watershed(200))


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    """A folder of ten landscapes, `0.png` to `9.png`."""
    folder = tmp_path_factory.mktemp("album")
    for seed in range(10):
        Image.fromarray(landscape(seed)[0]).save(folder / f"{seed}.png")
    return folder
