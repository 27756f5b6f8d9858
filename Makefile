PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
# To choose a build of PyTorch, name it: make test TORCH='torch --index-url https://download.pytorch.org/whl/cpu'
TORCH ?= torch
BIN := $(VENV)/bin

.PHONY: install demo test lint docs bench bench-scale bench-gpu clean

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg .python-version
	@$(PYTHON) -c '' || { \
	  echo "sslkd needs Python $(PYTHON_VERSION), and $(PYTHON) does not run. Install it with" \
	    "'uv python install $(PYTHON_VERSION)', with 'pyenv install $(PYTHON_VERSION)' or from python.org," \
	    "or name it: make PYTHON=/path/to/python" >&2; \
	  exit 1; }
	@# An environment of another Python version cannot be upgraded in place.
	@if [ -f $(VENV)/pyvenv.cfg ] && [ "$$($(BIN)/python -V)" != "$$($(PYTHON) -V)" ]; then \
	  echo "$(VENV) belongs to another Python version: run 'make clean', then try again" >&2; exit 1; fi
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade $(PIP_FLAGS) $(TORCH)
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[all]'
	touch $@

demo: install
	$(BIN)/sslkd demo exp/demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck $$(git grep --files-with-matches '^#!/usr/bin/env bash' -- .ci bin egs)

docs: install
	$(BIN)/python docs/make_commands.py >docs/commands.md
	$(BIN)/python docs/make_recipes.py
	$(BIN)/python docs/make_plot.py

bench: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/commands.py $(if $(DATA),--data $(DATA))

bench-scale: install
	$(BIN)/python benchmarks/scale.py

bench-gpu: install
	$(if $(DATA),,$(error bench-gpu needs a prepared corpus: make bench-gpu DATA=path/to/data))
	$(BIN)/pytest -k cuda
	$(BIN)/python benchmarks/gpu.py $(DATA) $$(mktemp -d)/exp

clean:
	rm -rf $(VENV) build dist *.egg-info
