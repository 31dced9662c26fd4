PYTHON ?= python3.11
BIN := .venv/bin
# Without its bytecode, torch takes several times as long to import.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode

NEWEST := .venv-newest/bin

.PHONY: report test-quick test test-all test-newest lint backends

report: .venv/report.stamp
	$(BIN)/opcov check

# The judge's, the model check's and the gate's decisions, against the CPU. No backend is needed.
QUICK := tests/records tests/results tests/fixing/test_stubs.py \
	$(addprefix tests/gating/test_,diffs.py passed_ops.py plan.py policy.py reports.py) \
	$(addprefix tests/worker/test_,comparison.py judge.py whole_model.py)
test-quick: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 -m 'not long' $(QUICK)

test: backends
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not long'

test-all: backends
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests that need no backend but the CPU. TESTS=tests/test_newest_torch.py is the short part.
TESTS ?= tests/test_newest_torch.py tests/tracers/test_tracers.py tests/backends/test_devices.py \
	tests/worker/test_judge.py tests/worker/test_training.py tests/worker/test_whole_model.py
test-newest: $(NEWEST)/opcov
	$(NEWEST)/pytest $(TESTS)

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

$(NEWEST)/opcov: pyproject.toml opcov/backends/versions.py | $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python $(PYTHON) .venv-newest
	$(BIN)/uv pip install --python $(NEWEST)/python --editable . pytest hypothesis \
		$$($(BIN)/python opcov/backends/versions.py newest)
	touch $@
