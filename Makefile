PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SOURCES := __init__.py train.py artifacts benchmarks common configs conversion data eval inference kernels model scripts testing training

.PHONY: train test test-all lint

train: $(INSTALLED)
	$(BIN)/python train.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

test-all: export TNL_TEST_SLOW = 1
test-all: test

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
