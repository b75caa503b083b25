PYTHON ?= python3
VENV := .venv
CONSTRAINTS :=
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-oldest test-convergence sweep frameworks figures lint

demo: $(INSTALLED)
	$(BIN)/tigon demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv/oldest CONSTRAINTS=.github/oldest.txt

test-convergence: $(INSTALLED)
	$(BIN)/pytest tests/convergence --convergence-seeds 1 -n auto --maxprocesses 8 $(ARGS)

sweep: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m sweep $(ARGS)

frameworks: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python tests/frameworks/run.py $(ARGS)

figures: $(INSTALLED)
	$(BIN)/python docs/figures.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The stamp is written last, so an interrupted install is done again.
$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	rm -f $@
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(addprefix -c ,$(CONSTRAINTS)) -e ".[dev]"
	touch $@
