PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-sim test-all lint docs test-gpu benchmark figures

demo: $(VENV)/.installed-plot
	$(BIN)/python -m gradtx.demo $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

# The files that it leaves out make their own parameters, on the CPU, or test what no device affects.
test-sim: LEFT_OUT := combinations distributed eager estimating interrupts long_run
test-sim: ARGS ?= tests/accelerator tests/adapters $(LEFT_OUT:%=--ignore tests/adapters/test_%.py)
test-sim: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist loadgroup --sim $(ARGS)

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

# It installs nothing, and a failure in one half does not cost the other's results.
test-gpu: RUN := $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'make test-gpu needs a CUDA device')"
	$(RUN) -m benchmarks $(ARGS); timed=$$?; $(RUN) -m pytest tests/cuda && exit $$timed

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python -m benchmarks --full $(ARGS)

figures: PAGE := docs/reference/performance.md
figures: $(VENV)/.installed-benchmark
	sed '/^<!-- `make figures`/q' $(PAGE) > $(PAGE).new
	printf '\nMeasured on: ' >> $(PAGE).new
	$(BIN)/python -m benchmarks --full --plot docs/reference/performance.png --cold-start 60 >> $(PAGE).new
	printf '\n### Each optimizer\n\n' >> $(PAGE).new
	$(BIN)/python -m benchmarks.catalogue >> $(PAGE).new
	printf '\n### Memory in training\n\n![Bytes for each parameter](memory.png)\n\n' >> $(PAGE).new
	$(BIN)/python -m benchmarks.training_memory --plot docs/reference/memory.png >> $(PAGE).new
	mv $(PAGE).new $(PAGE)
	$(BIN)/python -m gradtx.demo --plot docs/demo.png

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
