# Keeps clicks as a topic only: compacted objects, and no table.
apiVersion: lakestream.io/v1alpha1
kind: TableCatalog
metadata:
  name: none
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  type: NONE
---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: clicks
  namespace: lakestream
spec:
  clusterRef: {name: demo}
---
apiVersion: lakestream.io/v1alpha1
kind: MaterializationPolicy
metadata:
  name: clicks
  namespace: lakestream
spec:
  clusterRef: {name: demo}
  streamRef: {name: clicks}
  catalogRef: none
