# The first of these that is new enough, unless you set PYTHON.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
TORCH := $(shell grep '^torch==' envs/requirements.txt)

.PHONY: all setup test test-cluster lint bench pin

all: setup
	@$(BIN)/snakemake

setup: .venv/installed

.venv/installed: pyproject.toml envs/requirements.txt
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' 2>/dev/null || { \
		echo "ggufmake needs Python 3.11.4 or newer. Get one with \`uv python install 3.12\`, from conda-forge, or"; \
		echo "on Ubuntu 22.04 from the deadsnakes PPA. Then run: make PYTHON=python3.12"; exit 1; }
	@test "$$(uname -sm)" != "Darwin x86_64" || { echo "ggufmake needs a torch that has no build for Intel Macs."; \
		echo "Use a Linux container there. On Apple silicon, use a terminal that does not run under Rosetta."; exit 1; }
	@echo "Setting up .venv" >&2
	@test -x $(BIN)/pip || "$(PYTHON)" -m venv .venv || { \
		echo "On Debian or Ubuntu, install Python's venv module: sudo apt install python3-venv"; exit 1; }
	@# Plain pip takes 3 GB of CUDA with torch on Linux. uv knows where the CPU build is, if pip does not.
	@test "$$(uname)" != Linux || $(BIN)/pip install --quiet '$(TORCH)+cpu' -c envs/requirements.txt 2>/dev/null || { \
		$(BIN)/pip install --quiet uv && $(BIN)/uv pip install --python .venv --torch-backend cpu '$(TORCH)'; } || true
	@$(BIN)/pip install --quiet --constraint envs/requirements.txt --editable '.[dev]'
	@touch $@

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test-cluster: setup
	$(BIN)/pip install --quiet --constraint envs/requirements.txt --editable '.[slurm]'
	tests/cluster/with_slurm.sh $(BIN)/pytest tests/cluster -o addopts=

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python bench/run.py $(SECTIONS)

# Records what .venv holds as the versions that `make setup` installs.
pin:
	$(BIN)/pip list --format freeze --exclude ggufmake --exclude pip --exclude uv | sed 's/+cpu$$//' > envs/requirements.txt
