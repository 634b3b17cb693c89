"""Parses and compares Avro schemas, and decodes Avro's binary encoding."""
