# Sends the quickstart's orders to the external Delta table main.lakestream.orders.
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
kind: MaterializationPolicy
metadata:
  name: orders
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: orders}
  catalogRef: unity
