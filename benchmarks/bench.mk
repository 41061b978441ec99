.PHONY: bench bench-search bench-overhead bench-verdict bench-artifacts

bench: bench-artifacts bench-overhead bench-search bench-verdict

bench-search: $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.search $(ARGS)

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
