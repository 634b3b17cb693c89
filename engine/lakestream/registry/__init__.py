"""The built-in schema registry, and the client of an external one."""
