PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TREE := build/tree

.PHONY: install demo test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/wsi-pipeline demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# mypy and import-linter want one folder a package, so they get a copy laid out as the wheel is.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -R pipeline $(TREE)/wsi_pipeline && cp -R stages workflows $(TREE)/wsi_pipeline/
	MYPYPATH=$(TREE) $(BIN)/mypy -p wsi_pipeline
	PYTHONPATH=$(TREE) $(BIN)/lint-imports --no-cache
