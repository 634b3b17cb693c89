"""Decodes JSON values: plain, under a JSON Schema, or with a Kafka Connect schema."""
