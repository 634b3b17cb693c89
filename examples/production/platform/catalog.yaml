apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: glue
  namespace: streaming
spec:
  clusterRef: {name: main}
  type: ICEBERG
  connection:
    type: glue
    glue.region: eu-west-1
    warehouse: s3://example-lake/warehouse
  # Every other tenant may write only to the Glue database of its own name.
  access:
    - namespace: finance
      tableNamespaces: [finance, marts]
