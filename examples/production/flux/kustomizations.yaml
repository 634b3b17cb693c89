apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: streaming
  namespace: flux-system
spec:
  interval: 1m
  url: https://git.example.com/platform/streaming.git
  ref: {branch: main}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: streaming-platform
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: streaming}
  path: ./platform
  prune: false  # CloudNativePG deletes a database's volumes with its resource
  wait: true
  timeout: 15m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: streaming-tenants
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: streaming}
  path: ./tenants
  prune: true  # a pruned Stream keeps its topic, unless it says deletionPolicy: Delete
  wait: true
  timeout: 5m
