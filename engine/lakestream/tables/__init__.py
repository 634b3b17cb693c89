"""Turns streams into tables: `prepare` makes the rows, `delivery` commits them to `sinks`."""
