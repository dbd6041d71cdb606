PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -q

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/streampca demo

# Many tests wait for servers and processes, so there are more workers than a small machine has
# cores. The threads of a BLAS would then only get in each other's way.
test: .venv/.test
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# Each of the other stamps stands for the extra of its name.
.venv/.test .venv/.lint .venv/.peers: .venv/.%: .venv/.base
	$(INSTALL) -e '.[$*]'
	touch $@
