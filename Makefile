PYTHON_VERSION := $(shell cat .python-version)
# Any Python 3.9 or later. It is resolved outside the checkout, where pyenv cannot fail on .python-version.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')
BIN := .venv/bin
VENV := .venv/.python-$(PYTHON_VERSION)
GOAL ?= Where is my order ORD-123456?
export GOAL
# The tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo test test-quick lint test-model test-container constraints

run: .venv/.installed
	@$(BIN)/perdure run "$$GOAL"

demo: .venv/.installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" PERDURE_LOG_LEVEL=$${PERDURE_LOG_LEVEL:-warning} sh examples/accounts_payable/demo.sh

test: lint
	$(BIN)/pytest -n auto

test-quick: lint
	$(BIN)/pytest -n auto -m 'not (server or real_model or container)'

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that run the default local model, which is a large download and slow on a CPU.
test-model: .venv/.installed-dev
	$(BIN)/pytest -m real_model

# Builds the image and runs workers in it. docs/operations/deploying.md describes its variables, such as BASE_IMAGE.
# podman's own image format has no health check.
test-container: .venv/.installed-dev
	BUILDAH_FORMAT=docker $(BIN)/pytest -m container tests/containers

# Pins every dependency to its latest release. With PACKAGE=NAME, only that pin is added or upgraded.
constraints: $(VENV)
	echo uv | $(BIN)/uv pip compile --quiet --universal --python $(BIN)/python --python-version $(PYTHON_VERSION) \
		$(if $(PACKAGE),--upgrade-package $(PACKAGE),--upgrade) --no-header --no-annotate \
		--extra dev --output-file constraints.txt pyproject.toml -

# If the interpreter behind this link was uninstalled, the empty rule makes .venv out of date.
$(BIN)/python:

$(VENV): $(BIN)/python
	"$(or $(PYTHON),$(error python3 was not found. Install Python 3.9 or later, or set PYTHON))" scripts/create_venv.py
	touch $@

.venv/.installed: pyproject.toml constraints.txt $(VENV)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@
