"""JSON values: plain, under a JSON Schema, or in Kafka Connect's wrapper."""
