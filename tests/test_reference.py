"""Every public function has an example, and every example in a docstring runs."""

import doctest
import inspect
import pkgutil
from importlib import import_module

import matplotlib.pyplot as plt
import pytest

import dpyseg
from dpyseg.analysis import pictures

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
MODULES = [import_module(m.name) for m in pkgutil.walk_packages(dpyseg.__path__, "dpyseg.")]
EXAMPLES = {
    test.name: test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, globs={})
    if test.examples
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_as_written(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.DocTestRunner().run(EXAMPLES[name])
    plt.close("all")
    assert outcome.attempted and not outcome.failed


def test_every_public_function_has_an_example():
    public = [getattr(dpyseg, name) for name in dpyseg.__all__]
    for module in [each for each in public if inspect.ismodule(each)]:
        public += [getattr(module, name) for name in getattr(module, "__all__", ())]
    functions = [*filter(inspect.isfunction, public), pictures.overlay, pictures.colours]
    assert {dpyseg.segment, dpyseg.plots.layers, dpyseg.preprocessing.read_image} < set(functions)
    assert {f"{f.__module__}.{f.__name__}" for f in functions} - EXAMPLES.keys() == set()
