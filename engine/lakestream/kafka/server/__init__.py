"""Accepts Kafka connections, and admits, orders and answers their requests."""
