# `demo` and `test` need only Python 3.11 or later. Everything else goes into .venv and your cache folder.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal

# The tests whose outcome can depend on the kind of Redis.
CORE_TESTS := tests/sdk tests/core tests/bus tests/worker tests/dispatch tests/teams
SERVER_TESTS := $(CORE_TESTS) tests/faults/test_redis.py tests/faults/test_failover.py \
	tests/gateway/test_keys.py tests/cli/test_status.py

# Enough to use every dependency: Redis's URLs and TLS, the gateway, a worker, the SDK and the commands.
LOWEST_TESTS := tests/bus/test_address.py tests/gateway/test_callers.py tests/gateway/test_observable.py \
	tests/gateway/test_streams.py tests/sdk/test_map.py tests/cli/test_top.py tests/cli/test_conventions.py \
	tests/engines/test_large.py tests/engines/test_survival.py
LOWEST := .venv/lowest

NODE_MODULES := console/node_modules/.installed
NPM_RUN := npm --prefix console run --silent

# With no bytecode cache, each of the tests' many processes would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-slow test-redis test-valkey test-cluster test-lowest test-console \
	lint lint-console console constraints
.NOTPARALLEL:

demo: .venv/.local
	@$(BIN)/fabric demo

# ARGS goes to pytest. For example: make test ARGS='tests/gateway -k keys'
test: .venv/.dev
	$(PYTEST) -m "not real and not slow" $(ARGS)

test-all: test test-slow test-redis test-valkey test-cluster test-lowest test-console

# Real engines, the long runs, and the checks that download large tools. Each runner starts its own
# vLLM and SGLang, so there are only two, and a file stays with one of them.
test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "real or slow" --ignore tests/console $(ARGS)

# This one also starts every command as a user would, with no fork server.
test-redis: .venv/.dev
	FABRIC_TEST_SERVER=redis FABRIC_TEST_NO_FORK=1 $(PYTEST) -m "not real" $(SERVER_TESTS) $(ARGS)

test-valkey: .venv/.dev
	FABRIC_TEST_SERVER=valkey $(PYTEST) -m "not real" $(SERVER_TESTS) $(ARGS)

test-cluster: .venv/.dev
	FABRIC_TEST_SERVER=valkey FABRIC_TEST_CLUSTER=1 $(PYTEST) -m "not real and not standalone" $(CORE_TESTS) $(ARGS)

# On the oldest release of each dependency that pyproject.toml allows.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest --numprocesses auto --dist worksteal -m "not real and not slow" $(LOWEST_TESTS) $(ARGS)

# Needs chromium on PATH, and npm for the accessibility checker.
test-console: .venv/.dev $(NODE_MODULES)
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/console $(ARGS)

# Needs luacheck, which Debian calls lua-check.
lint: .venv/.dev lint-console
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.bus.lint_lua

# Needs Node 20.19 or later. The build is committed, so that installing Fabric does not.
console: $(NODE_MODULES)
	$(NPM_RUN) build

lint-console: .venv/.dev $(NODE_MODULES)
	$(BIN)/python console/openapi.py > console/node_modules/.openapi.json
	$(NPM_RUN) lint
	$(NPM_RUN) build -- --outDir node_modules/.build --logLevel warn
	@diff --recursive --brief console/node_modules/.build fabric/console \
		|| { echo "fabric/console is not what its source gives. Run: make console" >&2; exit 1; }

$(NODE_MODULES): console/package.json console/package-lock.json
	npm --prefix console ci --silent
	@touch $@

# Pins the newest releases that pyproject.toml allows.
constraints: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --upgrade \
		--quiet --no-header --no-annotate --output-file constraints.txt

# One stamp for each extra.
.venv/.local .venv/.dev: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Fabric and its $* extra into .venv" >&2
	@$(INSTALL) --editable '.[$*]'
	@touch $@

# The tests' own tools are installed second, and may not raise the versions that were chosen first.
$(LOWEST)/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip compile pyproject.toml --python $(LOWEST) --resolution lowest-direct --no-deps \
		--quiet --output-file $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --quiet --compile-bytecode --constraint $(LOWEST)/pins.txt \
		--editable . anthropic hypothesis openai pandas psutil pyarrow pytest pytest-timeout pytest-xdist trustme
	@touch $@

$(BIN)/python:
	@$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }
