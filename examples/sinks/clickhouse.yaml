# The latest state of each customer, in ClickHouse: SELECT * FROM lakestream.customers FINAL
# First: kubectl -n lakestream create secret generic clickhouse --from-file=password=./password
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: clickhouse
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: CLICKHOUSE
  connection:
    dsn: http://clickhouse.analytics.svc:8123
    user: lakestream
  connectionFrom:
    password:
      secretKeyRef: {name: clickhouse, key: password}
---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: customers
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  schema: {type: JSON}
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: customers
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: customers}
  catalogRef: clickhouse
  primaryKey: [id]
  framework: {writeMode: UPSERT}
  table: {compression: ZSTD}
