"""Encodes and decodes Kafka's messages. It does no I/O and knows no server."""
