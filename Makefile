# Each target sets up what it needs in .venv, from a bare Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
VIEW := build/view

.PHONY: demo test test-long test-bounds lint bench clean

demo: .venv/installed-core
	$(BIN)/tcompiler run "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]" \
		X=examples/data/flights.tns.gz B=random C=random --size r=32 --repeat 20

# The tests start many processes, which may not be allowed to write bytecode for themselves.
test: .venv/installed-test
	$(BIN)/python -m compileall -q tcompiler frontends backends
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-long: .venv/installed-test
	HYPOTHESIS_PROFILE=long $(BIN)/pytest --numprocesses=auto --dist=worksteal \
		-o faulthandler_timeout=0

test-bounds: .venv/installed-test
	$(BIN)/pytest --numprocesses=auto --dist=worksteal --check-bounds tests/test_properties.py

# Static tools need the installed shape, in which frontends and backends are inside the package.
lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(VIEW) && mkdir -p $(VIEW)
	cp -R tcompiler $(VIEW)/ && cp -R frontends backends $(VIEW)/tcompiler/
	cd $(VIEW) && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p tcompiler
	cd $(VIEW) && ../../$(BIN)/lint-imports --no-cache ../../pyproject.toml

bench: .venv/installed-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	@touch $@
