"""Pretrained words, with a tiny untrained transformer in a folder."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from planted import layered_picture

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.api.cli.main import main
from dpyseg.preprocessing import Picture, Pretrained
from dpyseg.preprocessing.images import picture


@pytest.fixture(scope="module", params=["Dinov2", "ViT"])
def folder(request, tmp_path_factory):
    import transformers

    size = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 4,
        "image_size": 32,
    }
    config = getattr(transformers, f"{request.param}Config")(**size)
    folder = tmp_path_factory.mktemp("transformer")
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def test_patch_features_line_up_with_the_picture(folder):
    pixels = np.zeros((60, 180, 3), np.uint8)
    pixels[:, 120:] = 255, 40, 0
    grid = Pretrained(model=folder).describe(Picture.read(pixels))
    jumps = np.linalg.norm(np.diff(grid, axis=1), axis=-1).mean(0)
    assert grid.shape == (20, 64, 16)
    assert jumps.argmax() / 64 == pytest.approx(2 / 3, abs=0.04)


def test_they_add_a_histogram_that_the_model_observes(folder):
    fit = dpyseg.segment(layered_picture()[0], pretrained=folder).fit
    assert fit.data[0].counts["pretrained"].shape[1] == sum(Pretrained().sizes)
    assert "pretrained_appearance.concentration" in fit.params


@pytest.mark.parametrize("command", ["segment", "discover"])
def test_one_line_says_what_is_missing(command, tmp_path, monkeypatch, capsys):
    Image.fromarray(layered_picture()[0]).save(tmp_path / "a.png")
    (tmp_path / "empty").mkdir()
    arguments = [command, str(tmp_path / "a.png"), "--out", str(tmp_path / "out")]
    assert main([*arguments, "--pretrained-model", str(tmp_path / "empty")]) == 1
    assert "cannot load the model" in capsys.readouterr().err.splitlines()[-1]
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main([*arguments, "--pretrained"]) == 1
    assert "pip install '.[pretrained]'" in capsys.readouterr().err.splitlines()[-1]


def test_the_default_model_also_guides_the_contours_in_one_pass(monkeypatch):
    pixels, truth = layered_picture()
    calls = []

    def planted_tokens(rgb, model, patches):
        calls.append(patches)
        vectors = np.random.default_rng(0).normal(size=(truth.max() + 1, 384)).astype("f4")
        return torch.from_numpy(vectors[truth[4::8, 4::8]]).permute(2, 0, 1)

    monkeypatch.setattr(picture, "patch_features", planted_tokens)
    result = dpyseg.segment(pixels, pretrained=True)
    assert len(calls) == 1 and result.fit.data.vocabulary.superpixels.pretrained
    assert adjusted_rand(result.labels, truth) > 0.95
    both = Picture.read(pixels)
    assert np.abs(both.maps(pretrained=True).contours - both.contours).max() > 0.1
