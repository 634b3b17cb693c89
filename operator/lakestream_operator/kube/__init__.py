"""A client for the Kubernetes API. It knows none of Lakestream's kinds."""
