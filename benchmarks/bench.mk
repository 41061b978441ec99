.PHONY: bench bench-search bench-overhead bench-verdict

bench: bench-overhead bench-search bench-verdict

bench-search: $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.search $(ARGS)

bench-overhead: system $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.overhead $(ARGS)
	python benchmarks/sandbox.py

bench-verdict: $(VENV)/.dev
	PYTHONPATH=tests python -m benchmarks.verdict $(ARGS)

$(VENV)/.peers: $(VENV)/.dev
	@echo "Installing the peers into $(VENV)"
	$(INSTALL) --group peers
	@touch $@
