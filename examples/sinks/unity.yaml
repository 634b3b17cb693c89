# Sends the topic invoices to the external Delta table main.lakestream.invoices.
apiVersion: v1
kind: Secret
metadata:
  name: unity
  namespace: lakestream
stringData:
  token: TOKEN
---
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: unity
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: DELTA_UC
  connection:
    uri: http://unity:8080
    catalog: main
    warehouse: s3://lake/external
  connectionFrom:
    token: {secretKeyRef: {name: unity, key: token}}
---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: invoices
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  schema: {type: JSON}
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: invoices
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: invoices}
  catalogRef: unity
