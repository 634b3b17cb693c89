# Sends the quickstart's orders to a Delta table. With no connection.warehouse, it lives in the
# cluster's object store, at tables/delta/lakestream/orders.
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: delta
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: DELTA
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: orders
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: orders}
  catalogRef: delta
