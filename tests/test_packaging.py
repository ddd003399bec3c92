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
from dpyseg.api.cli.main import main

skimage.io.imsave("cat.png", skimage.data.chelsea())
assert main(["segment", "cat.png", "--out", "out"]) == 0
modules = [module for name, module in sys.modules.items() if name.startswith("dpyseg")]
assert all(module.__file__.startswith(sys.argv[1]) for module in modules)
"""


def shipped(package):
    files = (p for p in package.rglob("*", recurse_symlinks=True) if "__pycache__" not in p.parts)
    return {p.relative_to(package): p.read_bytes() for p in files if p.is_file()}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("links", ["true", "false"], ids=["with links", "without links"])
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_segments_a_photograph(route, links, tmp_path):
    settings = {"user.name": "test", "user.email": "test@example.org", "core.symlinks": links}
    environment = os.environ | {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}

    def run(*command, **options):
        subprocess.run([str(word) for word in command], check=True, env=environment, **options)

    source, clone, site = tmp_path / "source", tmp_path / "clone", tmp_path / "site"
    clutter = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "demo")
    shutil.copytree(ROOT, source, symlinks=True, ignore=clutter)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add all"]):
        run("git", *command, cwd=source)
    run("git", "clone", "-q", source, clone)
    assert links == "true" or (clone / "src/dpyseg/models").is_file()
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    package = f"git+{source.as_uri()}"
    if route == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", *offline, "--no-compile", "--target", site, package)
    shutil.rmtree(source)
    shutil.rmtree(clone)
    assert {p.name for p in site.iterdir() if "dist-info" not in p.name} == {"bin", "dpyseg"}
    assert shipped(site / "dpyseg") == shipped(ROOT / "src/dpyseg")
    if (route, links) == (
        "wheel",
        "false",
    ):  # the others have the same files, and compiling is slow
        environment |= {"PYTHONPATH": str(site)}
        run(sys.executable, "-c", USE, site, cwd=tmp_path)
        assert (tmp_path / "out/labels/cat.png").exists()
