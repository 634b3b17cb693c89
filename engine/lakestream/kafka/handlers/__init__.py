"""Responds to Kafka's requests. Start at `apis.py`, the table that names every handler."""
