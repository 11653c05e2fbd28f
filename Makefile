PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# mypy and import-linter cannot follow the package-dir table, so they get the installed layout.
LAYOUT := build/layout
PIP_INSTALL := $(BIN)/pip install --quiet -c constraints.txt
EXTRAS := torch,jax,tensorflow,rivals,asv
TEST_EXTRAS := $(EXTRAS),triton,examples,dev

.PHONY: report report-gpu test lint install install-tests check-constraints

report: install
	$(BIN)/sinkspec report

# Needs no network: it uses the packages that PYTHON already has.
report-gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/offline .
	PYTHONPATH=$(CURDIR)/build/offline SINKSPEC_CACHE_DIR=$(CURDIR)/build/cache $(PYTHON) build/offline/bin/sinkspec report --device cuda --out report/gpu

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LAYOUT) && mkdir -p $(LAYOUT) && cp -Rp frontend $(LAYOUT)/sinkspec
	cp -Rp spec backends conformance asv_benches $(LAYOUT)/sinkspec
	MYPYPATH=$(LAYOUT) $(BIN)/mypy -p sinkspec
	PYTHONPATH=$(LAYOUT) $(BIN)/lint-imports

# "===" excludes a local build of torch, such as a CPU wheel, which has fewer requirements.
check-constraints: install
	$(PIP_INSTALL) --dry-run --ignore-installed ".[$(TEST_EXTRAS)]" \
		"$$(sed -n 's/^torch==/torch===/p' constraints.txt)"

install: $(INSTALLED)

install-tests: $(INSTALLED)-tests

$(INSTALLED): pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) -e ".[$(EXTRAS)]"
	touch $@

$(INSTALLED)-tests: $(INSTALLED)
	$(PIP_INSTALL) -e ".[$(TEST_EXTRAS)]"
	touch $@
