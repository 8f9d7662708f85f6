# Each target makes the environment that it needs. TRACE replaces the demo's generated requests.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest lint benchmark

demo: .venv/.core
	$(BIN)/testbed run chat $(if $(TRACE),--trace "$(TRACE)") $(if $(BACKEND),--backend $(BACKEND))

test: .venv/.dev
	$(BIN)/pytest -n auto --dist loadfile

# The same on the lowest versions that pyproject.toml allows. TESTS narrows it.
test-lowest: .venv-lowest/.dev
	.venv-lowest/bin/pytest $(or $(TESTS),-n auto --dist loadfile)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.dev
	$(BIN)/pytest --benchmark

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q testbed kernels_numba
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q testbed kernels_numba
	touch .venv/.core $@

# Each `NAME>=FLOOR` becomes `NAME==FLOOR`, but for torch, which the dev extra pins.
.venv-lowest/.dev: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z][][a-z0-9_.-]*>=[0-9.]+' pyproject.toml | grep -v '"torch>' \
		| sed -E 's/^"//; s/(\[.*\])?>=/==/' > .venv-lowest/floors.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/floors.txt --editable '.[dev]'
	touch $@
