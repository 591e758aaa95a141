PYTHON ?= python3
BACKEND ?= local
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo ui test chaos test-oldest-airflow lint bench pin

install: $(INSTALLED)

# torch goes in through pip, which honours a CPU build that the machine offers; uv is much faster for the rest.
$(INSTALLED): requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --quiet $$(grep -E '^(uv|torch)==' requirements.txt)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement requirements.txt --editable .
	touch $@

demo: install
	$(BIN)/python -m scripts.demo --backend $(BACKEND)

ui: install
	$(BIN)/python -m scripts.ui

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

chaos: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m chaos

test-oldest-airflow: install
	$(BIN)/python -m scripts.oldest_airflow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

# torch's own dependencies differ by platform, so pip chooses them.
pin: install
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --extra dev pyproject.toml \
		| grep -vE '^(nvidia-|cuda-|triton=)' > requirements.txt
