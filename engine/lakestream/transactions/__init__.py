"""Coordinates the transactions of Kafka producers. Their rules are in `api/transactions.py`."""
