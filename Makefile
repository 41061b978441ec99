PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt
export PATH := $(BIN):$(PATH)
# Without bytecode, each process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-s3 test-lowest test-python pytest lint system test-image simulate format constraints model-check agent-check clean

demo: $(VENV)/.installed
	rm -rf build/demo
	trialfleet init build/demo
	cd build/demo && env -u TRIALFLEET_BROKER -u TRIALFLEET_LEDGER trialfleet run study.toml

# The test image takes minutes to build and the first tests do not need it, so both start at once.
test:
	@$(MAKE) --no-print-directory --jobs 2 test-image pytest

pytest: system lint
	pytest -n 3 --dist worksteal $(ARGS)

test-slow: test-image
	pytest -n 3 --dist worksteal -m slow $(ARGS)

# Artifacts on a real S3 server, which micromamba installs from conda-forge.
test-s3: system $(VENV)/.s3
	pytest tests/artifacts/s3_check.py $(ARGS)

# The tests with the lowest version of each dependency that pyproject.toml allows. The test tools are
# installed second, under a freeze of the first step, so that they cannot raise any of those versions.
test-lowest: system $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) build/lowest
	$(UV) pip install --quiet --python build/lowest --resolution lowest-direct --editable '.[mcp,telemetry]'
	$(UV) pip freeze --quiet --python build/lowest --exclude-editable > build/lowest/versions.txt
	$(UV) pip install --quiet --python build/lowest --constraint build/lowest/versions.txt --group dev
	$(call pytest-in,build/lowest)

# The tests with the pinned versions on another interpreter: make test-python WITH=python3.15
test-python: system $(UV)
	$(if $(WITH),,$(error name an interpreter, as in: make test-python WITH=python3.15))
	$(UV) venv --quiet --clear --python $(WITH) build/python
	$(UV) pip install --quiet --python build/python --constraint constraints.txt \
		--editable '.[mcp,telemetry]' --group dev
	$(call pytest-in,build/python)

pytest-in = PATH="$(CURDIR)/$(1)/bin:$$PATH" $(1)/bin/pytest -n 3 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

system:
	@sh infra/install-test-packages.sh

test-image: system $(VENV)/.dev
	PYTHONPATH=tests python -c "from support.images import base_image; base_image()"

simulate: $(VENV)/.dev
	SIMULATION_SEEDS=$${SIMULATION_SEEDS:-100000} pytest -n auto --timeout 0 tests/simulation $(ARGS)
	VERDICT_RUNS=1000 pytest -n auto --timeout 0 tests/protocol/test_verdict.py -k fresh_noise

format: $(VENV)/.dev
	ruff format .
	ruff check --fix .

# A check of the protocol against a real OpenAI-compatible server: make model-check URL=http://127.0.0.1:8080/v1
model-check: $(VENV)/.dev
	python tests/models/protocol_check.py $(URL) $(ARGS)

# The recipes in docs/agents.md, with real opencode and Codex. It needs npm and Linux on x64.
AGENTS ?= $(CURDIR)/build/agents
agent-check: system $(VENV)/.dev
	mkdir -p $(AGENTS) && cp tests/agents/package.json $(AGENTS)
	npm install --prefix $(AGENTS) --ignore-scripts --no-audit --no-fund
	AGENTS=$(AGENTS) pytest tests/agents/real_check.py $(ARGS)

constraints: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --group dev --group peers \
		--no-header --no-annotate pyproject.toml -o constraints.txt $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(UV):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

$(VENV)/.installed: pyproject.toml constraints.txt | $(UV)
	@echo "Installing trialfleet into $(VENV)"
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(UV)
	@echo "Installing trialfleet and its development tools into $(VENV)"
	$(INSTALL) --editable '.[mcp,telemetry]' --group dev
	@touch $@ $(VENV)/.installed

$(VENV)/.s3: $(VENV)/.dev
	$(INSTALL) --editable '.[s3]'
	@[ -x "$${WEED:-build/seaweedfs/bin/weed}" ] || \
		micromamba create --yes --quiet --prefix $(CURDIR)/build/seaweedfs --channel conda-forge seaweedfs=4.18
	@touch $@

include infra/fleet.mk benchmarks/bench.mk
