PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test fuzz fuzz-parsers lint bench bench-peers gpu-check clean

# Without the extra `cuda`, an NVIDIA GPU could not call math functions.
demo: .venv/with-cuda
	$(BIN)/python examples/heat.py

test: .venv/with-test
	$(BIN)/pytest -q -n auto

fuzz: .venv/with-test
	$(BIN)/python -m tests.fuzz $(ARGS)

fuzz-parsers: .venv/with-test
	$(BIN)/python -m tests.fuzz.parsers $(ARGS)

lint: .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyOMP and Taichi pin their own dependencies, so they live apart. The benchmark uses them if they are there.
bench: .venv/with-bench
	$(BIN)/python -m bench $(if $(wildcard .venv/peers/installed),--python .venv/peers/bin/python) $(ARGS)

bench-peers: | $(BIN)/pip
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet pyomp taichi
	@touch .venv/peers/installed

# Installs nothing, as GPU nodes often have no network. It uses .venv if that works here, or else $(PYTHON).
GPU_PYTHON = $(shell $(BIN)/python -c 'import pytest' 2>/dev/null && echo $(BIN)/python || echo $(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@$(GPU_PYTHON) -c 'import offloom; d = offloom.devices(); print(*d, sep="\n"); exit(not d and "No GPU was found.")'
	OFFLOOM_TEST_GPU=1 $(GPU_PYTHON) -m pytest -q -k 'nvidia or amd or gpu'
	$(GPU_PYTHON) -m bench.gpu

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
