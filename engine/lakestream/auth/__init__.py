"""Checks users' passwords, for the Kafka port and the HTTP port alike."""
