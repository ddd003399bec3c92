import pyro
import pytest
import skimage.data
import torch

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
