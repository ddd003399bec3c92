PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install -q --no-compile -c constraints.txt
# pip would compile on one core, and also the libraries' own tests and every model of transformers.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests/|/transformers/models/' .venv/lib
PYTEST_SETTINGS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE MPLBACKEND=Agg
# Only Linux can be without a display.
NO_DISPLAY := $(if $(DISPLAY)$(WAYLAND_DISPLAY),,$(filter Linux,$(shell uname)))
SCREEN := $(if $(NO_DISPLAY),xvfb-run --auto-servernum --server-args="-screen 0 1600x1000x24")

.PHONY: demo test test-napari docs notebooks lint

demo: .venv/ready
	mkdir -p demo
	$(BIN)/python -c "import skimage.data, skimage.io; skimage.io.imsave('demo/coffee.png', skimage.data.coffee())"
	$(BIN)/dpyseg segment demo/coffee.png --out demo --uncertainty
	@echo "Open demo/overlays/coffee.jpg"

test: .venv/ready-dev
	$(PYTEST_SETTINGS) $(BIN)/python -m pytest -n auto --dist worksteal

test-napari: .venv/ready-dev .venv/ready-napari
	$(PYTEST_SETTINGS) $(SCREEN) $(BIN)/python -m pytest tests/napari_plugin

# Every page is read afresh, because Sphinx reports a page's problems only when it reads it.
docs: .venv/ready-docs
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning -c docs/site -d build/docs/doctrees . build/docs/html
	@echo "Open build/docs/html/index.html"

notebooks: .venv/ready-notebooks
	$(BIN)/jupyter lab notebooks

lint: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/basedpyright

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/ready: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) -e .
	-$(COMPILE)
	touch $@

.venv/ready-%: .venv/ready
	$(INSTALL) -e ".[$*]"
	-$(COMPILE)
	touch $@
