"""A client for the Kubernetes API. It is told which kinds exist, and knows none of Lakestream's."""
