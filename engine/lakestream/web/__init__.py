"""The HTTP APIs: admin, schema registry and Iceberg REST."""
