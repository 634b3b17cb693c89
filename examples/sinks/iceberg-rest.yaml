# Sends the topic shipments to an Iceberg REST catalog that takes OAuth2, such as Polaris.
apiVersion: v1
kind: Secret
metadata:
  name: polaris
  namespace: lakestream
stringData:
  credential: CLIENT_ID:CLIENT_SECRET
---
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: polaris
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: ICEBERG
  connection:
    type: rest
    uri: http://polaris:8181/api/catalog
    oauth2-server-uri: http://polaris:8181/api/catalog/v1/oauth/tokens
    scope: PRINCIPAL_ROLE:ALL
    warehouse: analytics
  connectionFrom:
    credential: {secretKeyRef: {name: polaris, key: credential}}
---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: shipments
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  schema: {type: JSON}
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: shipments
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: shipments}
  catalogRef: polaris
  table:
    partitionBy: [{column: __timestamp, transform: DAY}]
