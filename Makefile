PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PROGRAMS := .venv/programs

.PHONY: setup programs demo docs lint test benchmark

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --prefer-binary --constraint constraints.txt --editable '.[dev]'
	@# Tests read exports with FlowKit. It works with pandas 3, but its metadata would hold everything to pandas 2.
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt flowkit
	touch $@

# The servers and the browser that tests run. Those tests skip where one is missing.
programs:
	-@tests/deployment/install-programs $(PROGRAMS)

demo: setup
	$(BIN)/cytoserve demo

docs: setup
	$(BIN)/python docs/generate_api.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint programs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --durations 15

benchmark: setup
	$(BIN)/python -m benchmarks.speed
