# With no connection, this is the built-in Iceberg catalog, served over Iceberg REST.
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: lake
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: ICEBERG
---
# With no streamRef, this makes every topic of the namespace a table: orders is lakestream.orders.
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: tables
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  catalogRef: lake
