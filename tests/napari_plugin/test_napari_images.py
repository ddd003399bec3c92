"""The kinds of image layer."""

import dask.array
import numpy as np
import pytest
from driving import overlap

from dpyseg.api.napari_plugin import planes

KINDS = {
    "grey": lambda rgb: rgb[..., 1],
    "16 bits": lambda rgb: rgb[..., 1].astype(np.uint16) * 257,
    "float": lambda rgb: rgb / 255,
    "lazy": dask.array.from_array,
}
PLACES = {
    "scaled": {"scale": (0.5, 0.25), "translate": (100, -40), "units": ("um", "um")},
    "turned": {"scale": (2, 3), "rotate": 30, "affine": [[-1, 0, 9], [0.2, 1, 4], [0, 0, 1]]},
}


def finds_disc(labels, disc):
    return overlap(labels == np.median(labels[disc]), disc) > 0.85


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_pixel(kind, window, pixels, truth):
    window.add(KINDS[kind](pixels), name="discs")
    window.segment()
    assert finds_disc(window.layers["discs segments"].data, truth == 2)


def test_only_transparent_pixels_have_no_segment(window, pixels, truth):
    image = window.add(np.dstack([pixels, (truth != 3) * np.uint8(255)]), name="discs")
    window.segment()
    assert np.array_equal(window.layers["discs segments"].data == 0, truth == 3)
    window.press(window.panel.paint)
    window.click(image, (45, 35))
    window.settle()
    labels = window.layers["discs segments"].data
    assert np.array_equal(labels == 0, truth == 3) and labels[45, 35] == 1


@pytest.mark.parametrize("place", PLACES)
def test_layers_lie_on_a_transformed_image(place, window, pixels, truth):
    image = window.add(pixels, name="discs", **PLACES[place])
    window.object_mode()
    window.click(image, (45, 105))
    window.settle()
    mask = window.layers["discs object"]
    assert overlap(mask.data > 0, truth == 3) > 0.9
    image.translate = (7, 8)
    for corner in ((0, 0), (89, 0), (0, 139)):
        assert np.allclose(mask.data_to_world(corner), image.data_to_world(corner))


def test_a_large_pyramid_is_segmented_at_a_coarser_level(window, pixels, truth, monkeypatch):
    monkeypatch.setattr(planes, "MOST_PIXELS", truth.size)
    levels = [pixels.repeat(4, 0).repeat(4, 1), pixels, pixels[::2, ::2]]
    window.add(levels, name="discs", multiscale=True, scale=(2, 2))
    window.segment()
    assert window.panel.note.text() == "Level 1 of the pyramid is used, with 140×90 pixels."
    segments = window.layers["discs segments"]
    assert finds_disc(segments.data, truth == 2)
    assert np.allclose(segments.data_to_world((0, 10)), (3, 83))


def test_a_slice_of_a_stack_is_copied_and_segmented(window, pixels, truth):
    stack = np.stack([pixels * 0, pixels, pixels * 0])
    window.add(stack, name="film", scale=(5, 2, 2), translate=(10, 3, 4))
    assert "is a stack" in window.panel.note.text() and not window.panel.segment.isEnabled()
    window.viewer.dims.set_point(0, 15)
    window.press(window.panel.copy_slice)
    window.segment()
    segments = window.layers["film slice 1 segments"]
    assert finds_disc(segments.data, truth == 2)
    assert np.allclose(segments.data_to_world((1, 1)), (5, 6))


def test_an_image_that_cannot_be_segmented_gets_a_message(window, pixels):
    assert window.panel.note.text() == "Open an image to begin."
    window.add(np.zeros((40, 40, 4), np.uint8))
    window.segment()
    assert window.message == "Error: image: every pixel is transparent or masked"
