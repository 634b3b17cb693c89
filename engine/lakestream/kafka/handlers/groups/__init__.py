"""Translates the consumer group APIs into calls of the `GroupCoordinator`."""
