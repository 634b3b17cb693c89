"""Helpers that any sink, built in or from another package, may import beside `tables.sink`."""
