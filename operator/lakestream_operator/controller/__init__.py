"""The operator's I/O: kopf, the Kubernetes client and the admin client."""
