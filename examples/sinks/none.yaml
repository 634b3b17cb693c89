# Keeps the quickstart's orders as a topic only: compacted objects, and no table.
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: none
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: NONE
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: orders
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: orders}
  catalogRef: none
