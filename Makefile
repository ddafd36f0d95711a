PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test lint docs bench gpu-check

install: .venv

demo: .venv
	$(BIN)/aggnn demo

test: .venv
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv
	$(BIN)/python scripts/generate_reference.py

bench: .venv
	$(BIN)/pytest bench/

gpu-check: .venv
	$(BIN)/python -m bench.gpu_check

# The stamp is written last, so that an interrupted install is taken up again.
# Where pyenv lacks the version in .python-version, its python3 runs only outside this directory.
.PHONY: .venv
.venv: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
	$(PYTHON) -c '' 2>/dev/null || cd /; $(PYTHON) "$(CURDIR)/scripts/create_venv.py" $(PYTHON_VERSION) "$(CURDIR)/.venv"
	$(BIN)/pip install --editable '.[dev]'
	touch $@
