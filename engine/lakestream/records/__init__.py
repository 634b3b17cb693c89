"""Kafka record batches, and their Arrow form."""
