.PHONY: bench bench-search bench-overhead

bench: bench-overhead bench-search

bench-search: $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.search $(ARGS)

bench-overhead: system $(VENV)/.peers
	PYTHONPATH=tests python -m benchmarks.overhead $(ARGS)
	python benchmarks/sandbox.py

$(VENV)/.peers: $(VENV)/.dev
	@echo "Installing the peers into $(VENV)"
	$(INSTALL) --group peers
	@touch $@
