PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# pip takes this first, where it is set: TORCH="torch --index-url <PyTorch's CPU index>" avoids the large CUDA build.
TORCH ?=
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 8 --dist worksteal

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.test
	$(BIN)/sphinx-build --quiet --fail-on-warning docs docs/_build

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(if $(TORCH),$(BIN)/python -m pip install --quiet $(TORCH))
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[test,lint,docs]"
	touch $@
