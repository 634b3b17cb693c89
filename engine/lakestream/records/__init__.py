"""Kafka record batches: validation, stamping, and conversion to and from records and Arrow."""
