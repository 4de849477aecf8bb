MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?=
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test test-slow lint docs

serve: $(VENV)/.serve
	$(BIN)/paley serve "$(MODEL)" $(FLAGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: $(VENV)/.test
	@command -v chromium >/dev/null || echo "The page's browser tests need chromium on PATH: apt-get install chromium"
	$(BIN)/pip install -q -c constraints.txt -e '.[ray,retrieval]'
	$(BIN)/pytest -m slow

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/python -m tests.server.options.cli_page

$(VENV)/.serve: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Paley needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/.test: $(VENV)/.serve
	$(BIN)/pip install -c constraints.txt -e '.[test,dev,plot]'
	touch $@
