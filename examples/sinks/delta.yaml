# Sends the topic payments to a Delta table. With no connection.warehouse, it lives in the
# cluster's object store, at tables/delta/lakestream/payments.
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
kind: Stream
metadata:
  name: payments
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  schema: {type: JSON}
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: payments
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: payments}
  catalogRef: delta
