PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# Named after the version, so that a .venv left by another version is rebuilt.
INSTALLED := .venv/installed-$(PYTHON_VERSION)
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'

.PHONY: demo test lint docs

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

$(INSTALLED): pyproject.toml
	@$(BIN)/python $(CHECK_VERSION) 2>/dev/null || $(PYTHON) $(CHECK_VERSION) 2>/dev/null || { \
	  echo "$(PYTHON) is missing, or is not Python $(PYTHON_VERSION). Install Python $(PYTHON_VERSION) from" \
	    "https://www.python.org/downloads/, or pass PYTHON=/path/to/python$(PYTHON_VERSION)." >&2; exit 1; }
	$(BIN)/python $(CHECK_VERSION) 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
