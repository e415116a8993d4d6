# Each target sets up what it needs in .venv, and does so again only when pyproject.toml changes.

PORT ?= 8000
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
# More workers than cores, since many tests wait for a server.
WORKERS ?= 3
RUNS ?= 1500
# Which tests are repeated on PostgreSQL and MariaDB. CI takes the quicker "sql".
REPEAT ?= database
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
PYTEST := -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# The tests start hundreds of Python processes, and each would compile Django again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo install test test-postgres test-mariadb test-versions test-oldest test-newest soak lint docs bench

help:
	@echo 'make demo           serve the demo site on 127.0.0.1 (takes PORT and REDIS_URL)'
	@echo 'make test           run the tests (ARGS="-k keys -x" goes to pytest)'
	@echo 'make test-postgres  run the tests that use the database on a temporary PostgreSQL'
	@echo 'make test-mariadb   run the tests of history, alerts and models on a temporary MariaDB'
	@echo 'make test-versions  run the tests on the oldest and the newest Python and dependencies'
	@echo 'make soak           check the promises against RUNS new random runs (about 20 minutes)'
	@echo 'make lint           check style, types, layers, migrations and the manual'
	@echo 'make docs           serve the manual on 127.0.0.1 (takes PORT)'
	@echo 'make bench          run the benchmarks (ARGS goes to python -m benchmarks)'

demo: .venv/.app
	@$(BIN)/python manage.py demo --settings project.settings --port $(PORT)

install: .venv/.group-test .venv/.group-lint

test: .venv/.group-test
	$(BIN)/python $(PYTEST) $(ARGS)

test-postgres: .venv/.group-test
	$(BIN)/python -m tests.support.postgres $(BIN)/python $(PYTEST) -m $(REPEAT) $(ARGS)

test-mariadb: .venv/.group-test
	$(BIN)/python -m tests.support.mariadb $(BIN)/python $(PYTEST) -m $(REPEAT) \
		tests/reporting tests/models $(ARGS)

test-versions: test-oldest test-newest

# The versions are chosen afresh from the ranges in pyproject.toml, and override any cap that a
# test tool puts on them.
test-oldest: VERSION := 3.11
test-oldest: RESOLUTION := lowest-direct
test-newest: VERSION := 3.14
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --no-project --python "$$(.ci/find-python $(VERSION))" .venv/$*
	$(BIN)/uv pip compile --quiet --python .venv/$* --resolution $(RESOLUTION) --all-extras --no-deps \
		--no-header --no-annotate --group broker pyproject.toml > .venv/$*/versions.txt
	@.venv/$*/bin/python --version && cat .venv/$*/versions.txt
	$(INSTALL) --python .venv/$* --overrides .venv/$*/versions.txt \
		--editable . --requirements pyproject.toml --all-extras --group test
	PATH="$$PATH:$(CURDIR)/$(BIN)" .venv/$*/bin/python $(PYTEST) $(ARGS)

soak: .venv/.group-test
	SOAK=$(RUNS) $(BIN)/python -m pytest $(addprefix tests/promises/test_,machine.py traffic.py credits.py twins.py) $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m django makemigrations ratelimits --check --dry-run --settings tests.site.settings
	$(BIN)/mkdocs build --strict

docs: .venv/.group-docs
	$(BIN)/mkdocs serve --dev-addr 127.0.0.1:$(PORT)

bench: .venv/.group-test .venv/.group-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(if $(PYTHON),,$(error This needs Python 3.11 or later. Name one with: make PYTHON=/path/to/python))
	@echo 'Setting up .venv'
	@$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# The demo is installed by pip, so that it works wherever pip has been set up to.
.venv/.app: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.group-%: pyproject.toml | $(BIN)/uv
	@echo 'Installing the $* dependencies'
	@$(INSTALL) --python .venv --editable . --requirements pyproject.toml --all-extras --group $*
	@touch $@
