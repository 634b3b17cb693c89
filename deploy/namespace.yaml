apiVersion: v1
kind: Namespace
metadata:
  name: lakestream-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
