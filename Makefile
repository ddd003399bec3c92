PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint notebooks

demo: $(READY)  ## Segment a photograph into demo/
	mkdir -p demo
	$(BIN)/python -c "import skimage.data, skimage.io; skimage.io.imsave('demo/coffee.png', skimage.data.coffee())"
	$(BIN)/dpyseg segment demo/coffee.png --out demo
	@echo "Open demo/overlays/coffee.jpg"

test: $(READY)
	OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/python -m pytest -n auto

notebooks: $(READY)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[notebooks]"
	$(BIN)/jupyter lab notebooks

# mypy needs the folders under the names that they install as.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed build/lib
	$(BIN)/python -m pip install -q --no-deps --no-build-isolation --target build/typed .
	$(BIN)/mypy build/typed/dpyseg benchmarks training

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
