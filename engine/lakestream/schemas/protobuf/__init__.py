"""Compiles and compares Protobuf schemas, and decodes their messages."""
