PYTHON ?= python3.11
BIN := .venv/bin
# Without its bytecode, torch takes several times as long to import.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode

.PHONY: report test lint backends

report: .venv/report.stamp
	$(BIN)/opcov check

test: backends
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

backends: .venv/dev.stamp
	$(BIN)/opcov env create torch_xla
	$(BIN)/opcov env create torch_xla2

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/report.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[torchax]'
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/report.stamp
