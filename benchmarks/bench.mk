.PHONY: bench bench-evolve bench-search bench-overhead bench-verdict bench-artifacts

bench: bench-artifacts bench-evolve bench-overhead bench-search bench-verdict

bench-search: $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.search $(ARGS)

bench-evolve: $(VENV)/evolve-peers
	PYTHONPATH=tests python -m benchmarks.evolve --peers $</bin/python $(ARGS)

$(VENV)/evolve-peers: $(VENV)/.dev
	$(UV) venv --quiet --clear $@
	$(UV) pip install --quiet --python $@/bin/python gepa==0.1.4 openevolve==0.4.1

bench-overhead: system $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.overhead $(ARGS)
	python benchmarks/sandbox.py

bench-artifacts: $(VENV)/.s3
	PYTHONPATH=tests python -m benchmarks.artifacts $(ARGS)

bench-verdict: $(VENV)/.dev
	PYTHONPATH=tests python -m benchmarks.verdict $(ARGS)

$(VENV)/.peers: $(VENV)/.dev
	@echo "Installing the peers into $(VENV)"
	$(INSTALL) --group peers
	@touch $@
