PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/streampca demo

test: .venv/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# Each of the other stamps stands for the extra of its name.
.venv/.test .venv/.lint .venv/.peers: .venv/.%: .venv/.base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
