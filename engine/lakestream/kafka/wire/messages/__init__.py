"""Definitions of the Kafka messages that kafka-python lacks."""
