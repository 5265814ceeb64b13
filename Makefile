# The first Python on PATH that is new enough. Name another with `make PYTHON=...`.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
# The tests start Python hundreds of times, and with this each start would compile our code again.
unexport PYTHONDONTWRITEBYTECODE
# There are more workers than cores, since many tests mostly wait for a server.
QUICK_PYTEST = QUICK_TESTS=1 $(BIN)/python -m pytest --dist=worksteal --maxprocesses=16 \
	--numprocesses=$$((2 * $$(getconf _NPROCESSORS_ONLN) + 1))

.PHONY: demo demo-down test test-fast test-unit test-engines lint lab lab-down clean

demo: .venv/installed
	$(BIN)/infdeploy up -i inventories/local.yml
	@echo
	@$(BIN)/python examples/ask.py
	@echo
	@echo "The model keeps serving on 127.0.0.1:8000. To stop it: make demo-down"

demo-down: .venv/installed
	$(BIN)/infdeploy down -i inventories/local.yml --yes

test: lint
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m scripts.real_engines
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

# All that needs no lab, no GPU and no real engine.
test-fast: lint
	$(QUICK_PYTEST) --ignore=tests/lab -m 'not (lab or gpu or real_engines)'

# All that starts no server.
test-unit: lint
	$(QUICK_PYTEST) tests/unit

# Only the tests of the real vLLM and SGLang. The first run installs those in ~/.cache.
test-engines: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m scripts.real_engines
	$(BIN)/python -m pytest -m real_engines

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m tests.harness.lab up

lab-down: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab down

.PHONY: bench bench-transfers bench-caches bench-turn bench-errors bench-gateway bench-door bench-affinity
bench: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m benchmarks.door
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.transfers

bench-transfers: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m benchmarks.transfers

bench-caches: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m scripts.real_engines
	$(BIN)/python -m benchmarks.warm_starts

bench-turn: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.turn_overhead

bench-errors: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.error_rates

bench-gateway: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.gateway_overhead

bench-door: .venv/installed-for-tests
	$(BIN)/python -m benchmarks.door

bench-affinity: .venv/installed-for-tests
	$(BIN)/python -m tests.harness.lab prepare
	$(BIN)/python -m scripts.real_engines
	$(BIN)/python -m benchmarks.affinity

clean:
	rm -rf .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "infdeploy needs Python 3.11 or newer"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@ .venv/installed
