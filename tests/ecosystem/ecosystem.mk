.PHONY: test-ecosystem

test-ecosystem: .venv/.dev  ## Apache Kafka, Connect, Debezium, Spark and Go clients as judges; needs java, mvn and go
	$(BIN)/pytest -q -n 2 --dist loadfile --timeout 900 tests/ecosystem $(ARGS)
