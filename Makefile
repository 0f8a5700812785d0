PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: train test lint

train: $(INSTALLED)
	$(BIN)/python train.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

# The repository root is the package, so mypy reads it through a link named tnl.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	dir=$$(mktemp -d) && trap 'rm -r "$$dir"' EXIT && ln -s "$(CURDIR)" "$$dir/tnl" && cd "$$dir" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file tnl/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		--explicit-package-bases tnl

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
