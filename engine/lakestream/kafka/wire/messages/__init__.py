"""Holds the definitions of the Kafka messages that kafka-python lacks."""
