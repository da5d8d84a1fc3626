PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed

.PHONY: demo test lint fuzz bench gpu

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# Each worker has a core. With more threads, BLAS spins and some tests take ten times as long.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: $(INSTALLED)
	$(BIN)/python tests/fuzz.py
	$(BIN)/python tests/soak.py

# Where they are set, these halve a peer's BLAS.
unexport OPENBLAS_CORETYPE OPENBLAS_L2_SIZE

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet -e '.[bench]'
	$(BIN)/python benchmarks/targets.py --chart docs/speed.svg

# On a machine whose torch sees a GPU. It uses that Python, not the virtual environment's CPU torch.
gpu:
	$(PYTHON) -m pip install --quiet -e '.[gpu]'
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(PYTHON) -m pytest -q -k triton tests/kernels tests/runtime
	$(PYTHON) benchmarks/gpu.py

$(INSTALLED): pyproject.toml companionforge_rewrite/runtime/shim.c
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@
