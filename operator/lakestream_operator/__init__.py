"""The Kubernetes operator, and the `lakestream` command line."""
