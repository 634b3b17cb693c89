apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: invoices
  namespace: finance
spec:
  clusterRef: {name: main, namespace: streaming}
  partitions: 3
  config: {cleanup.policy: compact}
  schema: {type: JSON}
---
# One row for each invoice, in a database that the catalog opens to this namespace.
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: invoices
  namespace: finance
spec:
  clusterRef: {name: main, namespace: streaming}
  streamRef: {name: invoices}
  catalogRef: glue
  tableIdentifier: {namespace: marts, name: invoices}
  primaryKey: [number]
  framework: {writeMode: UPSERT}
---
apiVersion: lakestream.io/v1alpha1
kind: StreamUser
metadata:
  name: billing
  namespace: finance
spec:
  clusterRef: {name: main, namespace: streaming}
  access:
    - {topic: invoices, operations: [Read, Write]}
    - {topic: orders, operations: [Read]}  # granted by shop
    - {group: billing, operations: [Read]}
