"""Protobuf: schemas, their compatibility, and messages."""
