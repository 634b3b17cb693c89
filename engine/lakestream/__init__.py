"""Diskless Kafka whose topics are also lakehouse tables."""
