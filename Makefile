PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests wait for servers and timers, so more workers than cores still pay.
WORKERS ?= 6

.PHONY: demo chat test test-deploy lint bench soak simulate

demo: $(VENV)/has-package
	@$(BIN)/python examples/contact_list.py

chat: $(VENV)/has-chat
	@$(BIN)/python examples/chat/app.py $(ARGS)

# The tests start hundreds of interpreters, and without bytecode each would compile the package.
test: $(VENV)/has-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

test-deploy: $(VENV)/has-test-deploy
	$(BIN)/pytest -q tests/deploy $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/pytest $(or $(ARGS),benchmarks)

soak: $(VENV)/has-test
	$(BIN)/python tests/soak.py $(ARGS)

simulate: $(VENV)/has-package
	PYTHONPATH=tests $(BIN)/python -m simulation $(ARGS)

$(VENV)/has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --upgrade "pip>=25.1"
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/has-%: $(VENV)/has-package
	$(BIN)/python -m pip install -q --group $*
	@touch $@
