"""Selecting objects by clicks and boxes."""

import numpy as np
import pytest
from driving import overlap

import dpyseg

LEFT_DISC, RIGHT_DISC = (45, 35), (45, 105)


@pytest.fixture
def clicked(window, image):
    window.object_mode()
    window.click(image, LEFT_DISC)
    window.settle()


def mask(window):
    window.settle()
    return window.layers["discs object"].data > 0


def test_clicks_give_the_librarys_selection(window, image, pixels, truth, gate, clicked):
    assert overlap(mask(window), truth == 2) > 0.9
    window.press(window.panel.tools["outside"])
    window.click(image, (45, 45))
    window.press(window.panel.uncertainty)
    expected = dpyseg.segment(pixels).select([LEFT_DISC], [(45, 45)])
    assert np.array_equal(mask(window), expected.mask) and not expected.mask[45, 45]
    assert window.layers["discs next click"].data.tolist() == [list(expected.next_click)]
    wrong = np.where(expected.mask, 1 - expected.probability, expected.probability)
    assert np.allclose(window.layers["discs uncertainty"].data, wrong)
    assert len(gate.calls) == 1


def test_moving_deleting_and_undoing_a_click(window, image, truth, clicked):
    inside = window.layers["discs inside"]
    inside.mode = "select"
    window.drag(image, LEFT_DISC, (45, 70), RIGHT_DISC)
    assert overlap(mask(window), truth == 3) > 0.9
    inside.remove_selected()
    window.settle()
    assert "discs object" not in window.names and not window.panel.keep.isEnabled()
    window.press(window.panel.undo)
    assert overlap(mask(window), truth == 3) > 0.9
    window.undo_key()
    assert overlap(mask(window), truth == 2) > 0.9
    window.press(window.panel.clear)
    assert len(inside.data) == 0 and "discs object" not in window.names
    window.press(window.panel.undo)
    window.settle()
    window.layers.remove(inside)
    window.settle()
    assert "discs object" not in window.names
    window.press(window.panel.undo)
    assert overlap(mask(window), truth == 2) > 0.9


def test_a_new_box_replaces_the_last(window, image, truth):
    window.object_mode()
    window.press(window.panel.tools["box"])
    window.drag(image, (24, 14), (40, 40), (66, 56))
    assert overlap(mask(window), truth == 2) > 0.9
    window.drag(image, (66, 126), (40, 100), (24, 84))
    assert overlap(mask(window), truth == 3) > 0.9
    window.click(image, (5, 5))
    assert overlap(mask(window), truth == 3) > 0.9 and len(window.layers["discs box"].data) == 1
    window.press(window.panel.undo)
    assert overlap(mask(window), truth == 2) > 0.9
    window.press(window.panel.undo)
    window.settle()
    assert not window.layers["discs box"].data and not window.panel.undo.isEnabled()


def test_a_box_holds_the_pixels_whose_centres_are_in_it(window, clicked):
    window.press(window.panel.tools["box"])
    window.layers["discs box"].add_rectangles(np.array([[35.2, 24.8], [55.2, 44.8]]))
    pixels = np.argwhere(mask(window))
    assert (pixels.min(0).tolist(), pixels.max(0).tolist()) == ([36, 25], [55, 44])


def test_kept_objects_get_new_ids_and_spare_edits(window, image, truth, clicked):
    window.layers["discs object"].data[0, 0] = 1
    window.press(window.panel.keep)
    kept = window.layers["discs kept objects"]
    assert kept.data[0, 0] == 1 and len(window.layers["discs inside"].data) == 0
    kept.data[45, 110] = 5
    window.click(image, RIGHT_DISC)
    window.settle()
    window.press(window.panel.keep)
    assert overlap(kept.data == 1, truth == 2) > 0.9 and overlap(kept.data == 6, truth == 3) > 0.9
    assert kept.data[45, 110] == 5 and window.message.startswith("Kept as object 6, without 1 ")
    kept.undo()
    assert np.unique(kept.data).tolist() == [0, 1, 5]


def test_a_mask_that_was_edited_by_hand_is_kept(window, image, clicked):
    window.layers["discs object"].paint((5, 5), 1)
    window.click(image, (50, 40))
    assert not mask(window)[5, 5] and window.layers["discs object (edited)"].data[5, 5] == 1


def test_a_click_beside_the_image_gets_a_message(window, image, truth, clicked):
    window.click(image, (-6, 20))
    window.settle()
    assert window.message.startswith("Error: the inside click (-6, 20) is not in the image")
    assert not window.panel.keep.isEnabled()
    window.press(window.panel.undo)
    assert overlap(mask(window), truth == 2) > 0.9 and window.message.startswith("The object")
