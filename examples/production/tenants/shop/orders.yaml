apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: orders
  namespace: shop
spec:
  clusterRef: {name: main, namespace: streaming}
  partitions: 12
  retention: {time: 30d}
  grants:
    - {namespace: finance, operations: [Read]}
  schema:
    type: AVRO
    definition: |
      {"type": "record", "name": "Order", "fields": [
        {"name": "id", "type": "long"},
        {"name": "customer", "type": "string"},
        {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}}
      ]}
---
# The baseline: every topic of this namespace is a table in the Glue database shop.
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: tables
  namespace: shop
spec:
  clusterRef: {name: main, namespace: streaming}
  catalogRef: glue
  table:
    partitionBy: [{column: __timestamp, transform: DAY}]
---
# The application mounts the Secret checkout-lakestream.
apiVersion: lakestream.io/v1alpha1
kind: StreamUser
metadata:
  name: checkout
  namespace: shop
spec:
  clusterRef: {name: main, namespace: streaming}
  access:
    - {topic: orders, operations: [Read, Write]}
    - {group: "checkout-*", operations: [Read]}
