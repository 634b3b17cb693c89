"""Parses and compares Avro, JSON and Protobuf schemas, and decodes values into Arrow rows."""
