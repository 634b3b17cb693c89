apiVersion: lakestream.io/v1alpha1
kind: LakestreamCluster
metadata: {name: stored, namespace: shop}
spec:
  broker: {flushInterval: 10ms}
  compactor: {interval: 200ms}
  # The stored group offsets and producers would be past their lifetimes by now.
  gc: {paused: true}
---
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata: {name: lake, namespace: shop}
spec:
  clusterRef: {name: stored}
  type: ICEBERG
---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata: {name: orders, namespace: shop}
spec:
  clusterRef: {name: stored}
  retention: {time: unlimited}
  schema:
    type: JSON_SCHEMA
    framing: None
    definition: '{"type": "object", "properties": {"id": {"type": "integer"}}}'
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata: {name: orders, namespace: shop}
spec:
  clusterRef: {name: stored}
  streamRef: {name: orders}
  catalogRef: lake
