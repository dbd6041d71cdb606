PYTHON ?= python3
BIN := .venv/bin
# Compiling every module of every package would take most of the time. Python does those it needs.
INSTALL := $(BIN)/pip install -q --no-compile

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/streampca demo

# Each core has a worker, so the idle threads of a BLAS would only spin in another's way.
test: .venv/.test
	OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

# Each of the other stamps stands for the extra of its name.
.venv/.test .venv/.lint .venv/.peers: .venv/.%: .venv/.base
	$(INSTALL) -e '.[$*]'
	touch $@
