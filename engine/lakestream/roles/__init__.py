"""Broker, compactor and GC: wiring and settings."""
