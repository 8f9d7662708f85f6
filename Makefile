# Each target makes the environment that it needs. TRACE replaces the demo's generated requests,
# and ENGINE=vllm or ENGINE=sglang runs it on that engine's own scheduler, which needs no GPU.
PYTHON ?= python3
BIN := .venv/bin
ENGINES := $(patsubst requirements/%-no-deps.txt,%,$(wildcard requirements/*-no-deps.txt))
ifneq ($(filter-out builtin $(ENGINES),$(ENGINE)),)
$(error ENGINE should be one of: builtin $(ENGINES))
endif
OTHER_ENGINE := $(filter $(ENGINES),$(ENGINE))
DEMO := .venv$(OTHER_ENGINE:%=-%)

.PHONY: demo test test-engines $(ENGINES:%=test-%) test-lowest lint benchmark

demo: $(DEMO)/.core
	$(DEMO)/bin/testbed run chat $(OTHER_ENGINE:%=--engine %) $(if $(TRACE),--trace "$(TRACE)") $(if $(BACKEND),--backend $(BACKEND))

test: .venv/.dev
	$(BIN)/pytest -n auto --dist loadfile

# The same on the lowest versions that pyproject.toml allows. TESTS narrows it.
test-lowest: .venv-lowest/.dev
	.venv-lowest/bin/pytest $(or $(TESTS),-n auto --dist loadfile)

# Each engine has an environment of its own, as their requirements conflict. ENGINE picks one.
test-engines: $(addprefix test-,$(or $(OTHER_ENGINE),$(ENGINES)))

$(ENGINES:%=test-%): test-%: .venv-%/.core
	.venv-$*/bin/python -m pip install --quiet pytest pytest-benchmark
	TESTBED_ENGINE=$* .venv-$*/bin/pytest tests/engines/$* tests/docs -k "not test_manual or (examples_run and (engines or $*))"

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

.venv-%/.core: pyproject.toml requirements/%.txt requirements/%-no-deps.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-compile --requirement requirements/$*.txt --editable .
	.venv-$*/bin/python -m pip install --quiet --no-deps --no-compile --requirement requirements/$*-no-deps.txt
	touch $@

# Each `NAME>=FLOOR` becomes `NAME==FLOOR`, but for torch, which the dev extra pins.
.venv-lowest/.dev: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z][][a-z0-9_.-]*>=[0-9.]+' pyproject.toml | grep -v '"torch>' \
		| sed -E 's/^"//; s/(\[.*\])?>=/==/' > .venv-lowest/floors.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/floors.txt --editable '.[dev]'
	touch $@
