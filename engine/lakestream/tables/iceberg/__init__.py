"""The Iceberg sink. PyIceberg supplies the catalogs and the file formats; commits are built here."""

from lakestream.tables.iceberg.sink import IcebergSink

__all__ = ["IcebergSink"]
