PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
EXTRAS := dev,network,privacy,proxy,ray

.PHONY: demo test test-install lint docs

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed-extras
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-install: .venv/.installed-extras
	PHALANX_THOROUGH=1 $(BIN)/python -m pytest tests/test_install.py

lint: .venv/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-extras
	$(BIN)/python -m tests.reference > docs/reference.md
	$(BIN)/python -m tests.combinations > docs/compatibility.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$(EXTRAS)]"
	$(INSTALL) --no-deps byzfl mlc-chakra
	touch $@
