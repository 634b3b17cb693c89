"""Validates Kafka record batches, gives them offsets, and converts them to records and Arrow."""
