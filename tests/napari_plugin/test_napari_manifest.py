"""napari finds the plugin, and pays nothing for it."""

import subprocess
import sys

OPEN = """
import sys
import napari, numpy
from napari.settings import get_settings

get_settings(sys.argv[1])
viewer = napari.Viewer()
viewer.add_image(numpy.eye(40))
(action,) = [each for each in viewer.window.plugins_menu.actions() if "dpyseg" in each.text()]
action.trigger()
(panel,) = viewer.window.dock_widgets.values()
print(action.text(), panel.segment.isEnabled(), "torch" in sys.modules)
viewer.close()
"""


def output(*command):
    return subprocess.check_output([sys.executable, *command], text=True, encoding="utf-8")


def test_the_manifest_is_valid():
    assert "'dpyseg' valid" in output("-Xutf8", "-m", "npe2", "validate", "--imports", "dpyseg")


def test_the_plugins_menu_opens_the_panel_without_torch(tmp_path):
    said = output("-c", OPEN, tmp_path / "settings.yaml")
    assert said.splitlines()[-1] == "Segment and select (dpyseg) True False"


def test_the_library_does_not_import_napari():
    code = "import sys, dpyseg; dpyseg.segment; print({'napari', 'qtpy'} & sys.modules.keys())"
    assert output("-c", code).strip() == "set()"
