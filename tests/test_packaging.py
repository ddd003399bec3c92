"""The installed package works away from the checkout, with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USE = """
import sys

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("the network was used")

sys.addaudithook(refuse_network)
import skimage.data, skimage.io
import dpyseg.preprocessing
from dpyseg.api.cli.main import main

assert dpyseg.preprocessing.__file__.startswith(sys.argv[1])
skimage.io.imsave("cat.png", skimage.data.chelsea())
sys.exit(main(["segment", "cat.png", "--out", "out"]))
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_segments_a_photograph(route, tmp_path):
    def run(*command, **options):
        subprocess.run([str(word) for word in command], check=True, **options)

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "demo"),
    )
    pip, offline = (
        [sys.executable, "-m", "pip", "-q"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if route == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add all"]):
            run(
                "git",
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.org",
                *command,
                cwd=source,
            )
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "dpyseg",
    }
    run(sys.executable, "-c", USE, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert (tmp_path / "out/labels/cat.png").exists()
