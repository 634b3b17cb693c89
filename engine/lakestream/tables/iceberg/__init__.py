"""The Iceberg sink. PyIceberg supplies catalogs and file formats; commits are built here."""

from lakestream.tables.iceberg.sink import IcebergSink

__all__ = ["IcebergSink"]
