PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-convergence sweep figures lint

demo: $(INSTALLED)
	$(BIN)/tigon demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n auto $(ARGS)

test-convergence: $(INSTALLED)
	$(BIN)/pytest tests/convergence --convergence-seeds 1 -n auto --maxprocesses 8 $(ARGS)

sweep: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m sweep $(ARGS)

figures: $(INSTALLED)
	$(BIN)/python docs/figures.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The stamp is written last, so an interrupted install is done again.
$(INSTALLED): pyproject.toml
	rm -f $@
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
