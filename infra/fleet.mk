.PHONY: fleet scale fleet-down fleet-test

fleet: $(VENV)/.compose
	@$(BIN)/python infra/fleet.py up $(N)

scale: $(VENV)/.compose
	@$(BIN)/python infra/fleet.py scale $(N)

fleet-down: $(VENV)/.compose
	@$(BIN)/python infra/fleet.py down

# The compose fleet for real, on images built here. It needs root, for a network namespace of its own.
fleet-test: system $(VENV)/.dev $(VENV)/.compose
	$(BIN)/pytest tests/operating/compose_check.py $(ARGS)

$(VENV)/.compose: $(VENV)/.installed
	$(INSTALL) podman-compose
	@touch $@
