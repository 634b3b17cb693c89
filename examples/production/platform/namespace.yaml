apiVersion: v1
kind: Namespace
metadata:
  name: streaming
  labels:
    pod-security.kubernetes.io/enforce: restricted
