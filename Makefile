# make shards [INPUT=atlas.h5ad] [OUT=out] [OPTIONS='--val 0.1']    convert, unless up to date
# make test                                                         lint, types and tests
# make quick                                                        the tests that are not marked slow
# make bench, make bench-scale, make bench-remote [OPTIONS=...]     docs/performance.md, scale.md
# make faults                                                       docs/reliability.md
# make check-install                                                empty environments, old and new

PYTHON ?= python3
VENV ?= .venv
OUT ?= out
BIN := $(VENV)/bin

export INPUT OUT OPTIONS

.PHONY: shards test quick lint bench bench-scale bench-remote faults check-install

shards: $(VENV)/.core
	@$(BIN)/python tools/make_shards.py

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

quick: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m 'not slow'

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python tools/bench.py $(OPTIONS)

bench-scale: $(VENV)/.dev
	$(BIN)/python tools/bench_scale.py $(OPTIONS)
	$(BIN)/python tools/bench_plan.py

bench-remote: $(VENV)/.dev
	$(BIN)/python tools/bench_remote.py $(OPTIONS)

faults: $(VENV)/.dev
	$(BIN)/python tools/faults.py $(OPTIONS)

check-install: $(VENV)/.core
	$(BIN)/python tools/check_install.py $(OPTIONS)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install_torch.py
	@touch $@

$(VENV)/.core: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ $(VENV)/.core
