apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: orders
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  partitions: 6
  schema: {type: JSON}
