"""Pretrained words, with a tiny untrained transformer in a folder."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from planted import layered_picture

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.api.cli.main import main
from dpyseg.preprocessing import Embedding, Mean, Picture, Pretrained
from dpyseg.preprocessing.contours import model_files
from dpyseg.preprocessing.contours.model_files import weights_digest
from dpyseg.preprocessing.contours.transformer import PretrainedUnavailable, patch_features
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
    asked = dpyseg.preprocess(pixels, features=[Embedding(), Mean(Embedding())], pretrained=True)
    assert asked[0].values["mean_embedding"].equal(result.fit.data[0].values["mean_embedding"])
    both = Picture.read(pixels)
    assert np.abs(both.maps(pretrained=True).contours - both.contours).max() > 0.1


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
TINY |= {"image_size": 32, "intermediate_size": 16}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 50_000}
USABLE = {
    "Yolos": TINY | {"image_size": [32, 48], "num_detection_tokens": 7},
    "ViTMAE": TINY,
    "DeiT": TINY,
    "Beit": TINY,
    "IJepa": TINY,
    "Dinov2WithRegisters": TINY | {"num_register_tokens": 3},
    "DINOv3ViT": TINY | {"num_register_tokens": 2},
    "CLIPVision": TINY,
    "CLIP": {"vision_config": TINY, "text_config": TEXT},
    "Siglip": {"vision_config": TINY, "text_config": TEXT},
}
UNUSABLE = {
    "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
    "ConvNext": {"hidden_sizes": [4, 8], "depths": [1, 1], "num_stages": 2},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
    "Bert": TEXT,
    "ViT": TINY | {"num_channels": 1},
}
PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)


def saved_model(folder, kind="ViT", settings=TINY):
    import transformers

    network = transformers.AutoModel.from_config(getattr(transformers, f"{kind}Config")(**settings))
    network.save_pretrained(folder)
    return network.eval()


@pytest.mark.parametrize("kind", USABLE)
def test_each_patch_has_its_own_place_in_the_grid(kind, tmp_path):
    saved_model(tmp_path, kind, USABLE[kind])
    grid = patch_features(PIXELS, str(tmp_path), 15)
    assert grid.shape == (16, 3, 5) and grid.equal(patch_features(PIXELS, str(tmp_path), 15))
    for row, column in np.ndindex(3, 5):
        changed = PIXELS.copy()
        changed[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] ^= 255
        moved = (patch_features(changed, str(tmp_path), 15) - grid).norm(dim=0)
        assert moved.argmax() == 5 * row + column


@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_model_without_such_a_grid_is_refused_in_one_line(kind, tmp_path):
    saved_model(tmp_path, kind, UNUSABLE[kind])
    with pytest.raises(PretrainedUnavailable, match=r"\A[^\n]*not a vision transformer[^\n]*\Z"):
        dpyseg.segment(PIXELS, pretrained=tmp_path)


def test_missing_or_damaged_weights_are_refused(tmp_path):
    saved_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(PretrainedUnavailable, match="weights lack"):
        patch_features(PIXELS, str(tmp_path), 15)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(PretrainedUnavailable, match="cannot load"):
        patch_features(PIXELS, str(tmp_path), 15)


@pytest.mark.parametrize(
    ("declared", "pixels"),
    [
        ({"image_mean": [0.5, 0.4, 0.1], "image_std": 0.5}, (PIXELS / 255 - [0.5, 0.4, 0.1]) * 2),
        ({"do_normalize": False, "rescale_factor": 0.01}, PIXELS / 100),
        ({"do_rescale": False, "image_mean": 128, "image_std": 64}, PIXELS / 64 - 2),
        (None, (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
    ],
)
def test_a_model_gets_the_pixels_that_it_declares(declared, pixels, tmp_path):
    network = saved_model(tmp_path)
    if declared:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(declared))
    batch = torch.tensor(pixels).float().permute(2, 0, 1)[None]
    expected = network(batch, interpolate_pos_encoding=True).last_hidden_state[0, 1:]
    found = patch_features(PIXELS, str(tmp_path), 15)
    torch.testing.assert_close(found.flatten(1).T, expected, atol=1e-4, rtol=0)


def test_a_folder_is_kept_as_an_absolute_path(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("mine", "./mine/", "~/mine", Path("mine"), tmp_path / "mine"):
        assert Pretrained(model=name).model == str(tmp_path / "mine")
    assert Pretrained(model="some/model").model == weights_digest("some/model") == "some/model"


@pytest.mark.parametrize("tick", [0, 2], ids=["old files", "young files"])
def test_new_weights_in_a_folder_are_noticed(tick, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "CLOCK_TICK", tick)
    image, seen = Picture.read(PIXELS), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        saved_model(tmp_path)
        seen.append(
            (weights_digest(str(tmp_path)), image.patch_features(str(tmp_path), 15)[0, 0, 0])
        )
    assert seen[0] == seen[2] and all(a != b for a, b in zip(seen[0], seen[1], strict=True))
    if not tick:
        monkeypatch.delattr(model_files.hashlib, "file_digest")  # nothing is read again
        assert weights_digest(str(tmp_path)) == seen[0][0]
