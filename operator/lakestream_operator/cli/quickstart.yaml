# Copied from examples/quickstart by `make crds`, so that an installed package has it.
---
apiVersion: lakestream.io/v1alpha1
kind: LakestreamCluster
metadata:
  name: demo
  namespace: lakestream
spec:
  objectStore:
    url: s3://lake/demo
    endpoint: http://s3.lakestream.svc:8333
    externalEndpoint: http://localhost:8333
    region: us-east-1
    credentialsSecretRef: {name: s3}
  metadataStore:
    urlSecretRef: {name: demo-db-app, key: uri}
  compactor:
    interval: 2s
  gc:
    interval: 5s
    gracePeriod: 20s
---
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: lake
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: ICEBERG
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: tables
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  catalogRef: lake
---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: orders
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  partitions: 6
  schema: {type: JSON}
