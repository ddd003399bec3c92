"""An install in which nothing can be written, with no home, as in a container."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
USE = """
import sys
import numpy as np
import dpyseg
from dpyseg.preprocessing.superpixels import watershed

assert watershed.__file__.startswith(sys.argv[1])
result = dpyseg.segment(np.kron([[0, 255]], np.ones((24, 16))).astype(np.uint8))
assert result.labels[0, 0] != result.labels[0, -1]
assert watershed._flood.stats.cache_path is None
dpyseg.gibbs, dpyseg.plots.overlay(result), result.fit.to_arviz(1)
"""


def test_it_segments_plots_and_exports_with_nowhere_to_keep_a_cache(tmp_path):
    # Permissions do not stop root, but a file that stands where a folder should be stops everyone.
    site, ignore = tmp_path / "site", shutil.ignore_patterns("__pycache__")
    folders = ["analysis", "api", "guides", "inference", "models", "preprocessing"]
    shutil.copytree(
        ROOT / "src/dpyseg", site / "dpyseg", ignore=lambda *_: [*folders, "__pycache__"]
    )
    for name in folders:
        shutil.copytree(ROOT / name, site / "dpyseg" / name, ignore=ignore)
    for package in list(site.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    places = ("XDG_", "NUMBA_", "MPLCONFIGDIR", "PYTHONPYCACHEPREFIX")
    environment = {name: x for name, x in os.environ.items() if not name.startswith(places)}
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(site), "NUMBA_OPT": "0"}
    subprocess.run([sys.executable, "-c", USE, site], check=True, cwd=tmp_path, env=environment)
