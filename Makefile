PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The versions that the tests are run with. Override them to try others:
#   make test VENV=.venv2 EXTRAS=dev PINS='numpy>=2'
EXTRAS ?= dev,serve
PINS ?= torch==2.13.0 triton==3.6.0 numpy<2

.PHONY: install quickstart quickstart-nvfp4 test lint format check-install gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(foreach pin,$(PINS),'$(pin)') --editable '.[$(EXTRAS)]'
	touch $@

quickstart quickstart-nvfp4: install
	$(BIN)/trtq build build_configs/$@.yaml

test: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

check-install:
	PYTHON=$(PYTHON) bash scripts/check_install.sh

gpu-check: install
	$(BIN)/python scripts/gpu_check.py
