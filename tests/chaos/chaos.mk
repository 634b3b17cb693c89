SEEDS ?= 1
FAULTS ?= 25

.PHONY: chaos
chaos: .venv/.dev  ## Crash every step, and run real processes under FAULTS faults for each of SEEDS
	CHAOS_SEEDS="$(SEEDS)" CHAOS_FAULTS=$(FAULTS) $(BIN)/pytest -q -n 2 --dist worksteal -rP tests/chaos $(ARGS)
