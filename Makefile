PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install -q -c constraints.txt

.PHONY: demo test notebooks lint

demo: .venv/ready
	mkdir -p demo
	$(BIN)/python -c "import skimage.data, skimage.io; skimage.io.imsave('demo/coffee.png', skimage.data.coffee())"
	$(BIN)/dpyseg segment demo/coffee.png --out demo --uncertainty
	@echo "Open demo/overlays/coffee.jpg"

test: .venv/ready-dev
	OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/python -m pytest -n auto

notebooks: .venv/ready-notebooks
	$(BIN)/jupyter lab notebooks

# mypy needs the folders under the names that they install as.
lint: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(INSTALL) --no-deps --no-build-isolation --target build/typed .
	$(BIN)/mypy build/typed/dpyseg benchmarks training

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/ready-%: .venv/ready
	$(INSTALL) -e ".[$*]"
	touch $@
