FUZZ_SCALE ?= 100
FUZZ_SEED ?= 1

.PHONY: fuzz

fuzz: .venv/.dev  ## The fuzzers, FUZZ_SCALE times as long as in `make test`
	FUZZ_SCALE=$(FUZZ_SCALE) FUZZ_SEED=$(FUZZ_SEED) $(BIN)/pytest -q --timeout 0 tests/fuzz $(ARGS)
