"""The controller watches resources, and applies their plans to Kubernetes and to the engines."""
