# The interpreter named in .python-version if it is installed, and otherwise python3.
PREFERRED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# gpu-check and gpu-import install nothing: a GPU host may have no network.
INSTALLED_PYTHON := $(if $(wildcard .venv/installed-*),$(BIN)/python,python3)

.PHONY: run test test-slow lint bench install upgrade gpu-check gpu-import

run: .venv/installed-run
	$(BIN)/kvbench run $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/pytest benchmarks $(ARGS)

gpu-check:
	$(INSTALLED_PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-import:
	$(INSTALLED_PYTHON) -m benchmarks.gpu_check.publish $(ARGS)

upgrade: install
	$(BIN)/uv pip compile pyproject.toml --extra dev --upgrade --quiet --no-header --no-annotate \
		--python-version $(shell cat .python-version) --python-platform linux --output-file constraints.txt

install: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-run: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing kvbench into .venv. The first time, this downloads about 3 GB."
	@$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing kvbench and its development tools into .venv."
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed-run
