PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: install demo test test-slow lint cuda-code

install: .venv/.product

demo: .venv/.product
	$(BIN)/clanker demo

test: .venv/.tools
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -m "not slow and not network"

# What `test` leaves out: long scenarios, and whatever installs or downloads.
test-slow: .venv/.tools
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m "slow or network"

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Emits, compiles, interprets and counts a GPU's kernels. It installs torch's CUDA build, some 5 GB,
# into .venv-cuda, and needs no GPU.
cuda-code: .venv/.product
	$(BIN)/python -m benchmarks.cuda_code

.venv/.product: requirements.txt pyproject.toml
	@$(PYTHON) clanker/devices/install.py
	@touch $@

.venv/.tools: .venv/.product requirements-dev.txt
	$(PIP) -r .venv/requirements.txt -r requirements-dev.txt
	@touch $@
