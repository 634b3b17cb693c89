"""Avro: schemas, their compatibility, and binary values."""
