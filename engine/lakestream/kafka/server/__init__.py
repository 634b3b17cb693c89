"""Accepts Kafka connections, and admits, dispatches and orders their requests."""
