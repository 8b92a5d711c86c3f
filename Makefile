# The first of these that is new enough, unless you set PYTHON.
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
PYTHON ?= $(shell for p in python3 python3.15; do $$p $(IS_NEW_ENOUGH) && echo $$p && break; done)
BIN := .venv/bin
TORCH := $(shell grep -E '^torch(vision)?==' envs/requirements.txt)
INSTALL := $(BIN)/uv pip install --quiet --python .venv --constraint envs/requirements.txt

.PHONY: all setup test test-cluster lint bench families pin

all: setup
	@$(BIN)/snakemake

setup: .venv/installed

.venv/installed: pyproject.toml envs/requirements.txt
	@"$(PYTHON)" $(IS_NEW_ENOUGH) || { \
		echo "ggufmake needs Python 3.15 or newer. Get one with \`uv python install 3.15\`, or from conda-forge."; \
		echo "Then run: make PYTHON=python3.15"; exit 1; }
	@test "$$(uname -sm)" != "Darwin x86_64" || { echo "ggufmake needs a torch that has no build for Intel Macs."; \
		echo "Use a Linux container there. On Apple silicon, use a terminal that does not run under Rosetta."; exit 1; }
	@echo "Setting up .venv" >&2
	@test -x $(BIN)/pip && $(BIN)/python $(IS_NEW_ENOUGH) || "$(PYTHON)" -m venv --clear .venv || { \
		echo "On Debian or Ubuntu, install Python's venv module: sudo apt install python3-venv"; exit 1; }
	@$(BIN)/pip install --quiet uv
	@# On Linux the usual torch brings 3 GB of CUDA. uv knows where the CPU build is, if that place can be reached.
	@test "$$(uname)" != Linux || UV_HTTP_RETRIES=0 $(INSTALL) --torch-backend cpu $(TORCH) 2>/dev/null || true
	@# uv is the quicker, and only pip reads pip's own settings, such as a mirror.
	@$(INSTALL) --editable '.[dev]' || $(BIN)/pip install --quiet --constraint envs/requirements.txt --editable '.[dev]'
	@touch $@

# The workers share the cores, so a thread that spins while it waits would slow the others.
test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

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

families: setup
	$(BIN)/python bench/families_table.py

# Records what .venv holds as the versions that `make setup` installs.
pin:
	$(BIN)/pip list --format freeze --exclude ggufmake --exclude pip --exclude uv \
		| sed 's/+cpu$$//' | grep -v -E '^(nvidia-|cuda-|triton=)' > envs/requirements.txt
