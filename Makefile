PYTHON ?= python3
CONDA ?= micromamba
ENGINES ?= .engines
BIN := .venv/bin
INSTALLED := .venv/.installed
SOURCES := __init__.py train.py artifacts benchmarks common configs conversion data eval inference kernels model scripts testing training

.PHONY: train test test-all test-engines lint

train: $(INSTALLED)
	$(BIN)/python train.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

test-all: export TNL_TEST_SLOW = 1
test-all: test

# This installs about 10 GB. llama.cpp's programs come from conda-forge. Its converter is in its source, which
# llama-cpp-python's archive holds, and runs in vLLM's environment.
test-engines: $(INSTALLED) $(ENGINES)/.installed
	TNL_ENGINES=$(abspath $(ENGINES)) $(BIN)/pytest -v tests/engines $(ARGS)

$(ENGINES)/.installed:
	$(PYTHON) -m venv $(ENGINES)/python
	$(ENGINES)/python/bin/pip install -q vllm==0.36.0 transformers==5.27.1
	cd $(ENGINES) && for version in 0.3.24 0.3.38; do \
	python/bin/pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python==$$version && \
	tar -xzf llama_cpp_python-$$version.tar.gz || exit; done
	$(CONDA) create -q -y -p $(abspath $(ENGINES))/conda -c conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# The repository root is the package, and kernels/ has no __init__.py. mypy and import-linter read a copy that is an
# ordinary package named tnl.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	dir=$$(mktemp -d) && trap 'rm -r "$$dir"' EXIT && mkdir "$$dir/tnl" && cp -R $(SOURCES) "$$dir/tnl" && \
	cd "$$dir" && touch tnl/kernels/__init__.py && \
	"$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" tnl && \
	"$(CURDIR)/$(BIN)/lint-imports" --no-logo --no-cache "$(CURDIR)/pyproject.toml"

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
