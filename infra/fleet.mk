.PHONY: fleet scale fleet-down fleet-test

# `make fleet BASE=IMAGE` chooses the base image. A variable BASE in the environment is ignored.
ifeq ($(origin BASE),environment)
unexport BASE
endif

fleet: $(VENV)/.compose
	@$(BIN)/python infra/fleet.py up $(if $(N),"$(N)")

scale: $(VENV)/.compose
	@$(BIN)/python infra/fleet.py scale $(if $(N),"$(N)")

fleet-down: $(VENV)/.compose
	@$(BIN)/python infra/fleet.py down

# Tests the compose fleet on images built here. It needs root, for a network namespace of its own.
fleet-test: system $(VENV)/.dev $(VENV)/.compose
	$(BIN)/pytest tests/operating/compose_check.py $(ARGS)

include infra/clusters.mk

$(VENV)/.compose: $(VENV)/.installed
	$(INSTALL) podman-compose
	@touch $@
