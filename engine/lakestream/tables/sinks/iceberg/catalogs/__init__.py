"""The catalogs that can hold an Iceberg table: the built-in one, and those outside the cluster."""
