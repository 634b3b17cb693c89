# Resources may arrive in any order, so there are no sync waves.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: streaming-platform
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/streaming.git
    targetRevision: main
    path: platform
  destination: {server: "https://kubernetes.default.svc"}
  syncPolicy:
    # Not pruned: CloudNativePG deletes a database's volumes with its resource.
    automated: {selfHeal: true}
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: streaming-tenants
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/streaming.git
    targetRevision: main
    path: tenants
    directory: {recurse: true}
  destination: {server: "https://kubernetes.default.svc"}
  syncPolicy:
    # A pruned Stream keeps its topic, unless it says deletionPolicy: Delete.
    automated: {prune: true, selfHeal: true}
