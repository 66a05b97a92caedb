PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# To try other versions: make test VENV=.venv2 EXTRAS=dev CONSTRAINTS=other.txt
EXTRAS ?= dev,serve
CONSTRAINTS ?= constraints.txt

.PHONY: install quickstart quickstart-nvfp4 test lint format check-install check-images gpu-check gpu-kit

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@

quickstart quickstart-nvfp4: install
	$(BIN)/trtq build build_configs/$@.yaml

test: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

check-install:
	PYTHON=$(PYTHON) bash scripts/check_install.sh

check-images:
	PYTHON=$(PYTHON) bash scripts/check_images.sh

gpu-check: install
	$(BIN)/python scripts/gpu_check.py

gpu-kit: install
	$(BIN)/python scripts/gpu_kit.py
