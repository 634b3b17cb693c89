---
apiVersion: lakestream.io/v1alpha1
kind: Stream
metadata:
  name: payments
  namespace: kafka
spec:
  clusterRef:
    name: next
    namespace: streaming
  partitions: 6
  retention:
    time: 30d
---
apiVersion: lakestream.io/v1alpha1
kind: StreamUser
metadata:
  name: billing
  namespace: kafka
spec:
  clusterRef:
    name: next
    namespace: streaming
  username: billing
  passwordSecretRef:
    name: billing
    key: password
  access:
  - topic: payments
    operations:
    - Read
    - Write
  - group: billing-*
    operations:
    - Read
