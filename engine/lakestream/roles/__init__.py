"""Builds the broker, the compactor and GC from the engine's parts, and runs each as a process."""
