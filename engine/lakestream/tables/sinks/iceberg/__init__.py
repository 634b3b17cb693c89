"""The Iceberg sink. PyIceberg supplies catalogs and file formats; commits are built here."""
