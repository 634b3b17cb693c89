"""Materialization of streams as tables, and the sinks."""
