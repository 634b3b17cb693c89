"""Plans the Kubernetes objects that run a cluster."""
