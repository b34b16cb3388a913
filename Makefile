# make shards [INPUT=atlas.h5ad] [OUT=out] [OPTIONS='--val 0.1']    convert, unless up to date
# make test                                                         lint, types and tests
# make quick                                                        the tests that are not marked slow
# make bench, make bench-scale, make bench-remote [OPTIONS=...]     docs/performance.md, scale.md
# make bench-features                                               docs/performance.md
# make gpu [OPTIONS=...]                                            docs/distributed.md; needs a GPU
# make faults                                                       docs/reliability.md
# make check-install                                                empty environments, old and new

PYTHON ?= python3
VENV ?= .venv
OUT ?= out
BIN := $(VENV)/bin

export INPUT OUT OPTIONS
# Containers often set this. Each process that a test starts would then compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: shards test quick lint bench bench-features bench-scale bench-remote gpu faults check-install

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

bench-features: $(VENV)/.dev
	for name in parquet soma shards_input sets mix many_tars block_size; do \
		$(BIN)/python tools/bench_$$name.py || exit; \
	done

bench-scale: $(VENV)/.dev
	$(BIN)/python tools/bench_scale.py $(OPTIONS)
	$(BIN)/python tools/bench_plan.py

bench-remote: $(VENV)/.dev
	$(BIN)/python tools/bench_remote.py $(OPTIONS)

gpu: $(VENV)/.dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"make gpu needs a CUDA GPU, and torch {torch.__version__} finds none. " \
		"If this machine has one, delete $(VENV), so that the CUDA build is installed.")'
	$(BIN)/pytest -q -rs -m device
	$(BIN)/python tools/bench_device.py --device cuda $(OPTIONS)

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

# uv installs these 200 packages much faster than pip.
$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e '.[dev]'
	@touch $@ $(VENV)/.core
