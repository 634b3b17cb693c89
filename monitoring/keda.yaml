# Scales the production example's compactors on their backlog, in place of the HPA main-compactor.
# KEDA divides the query's value by the threshold: one compactor for each 512 MiB that waits.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: main-compactor
  namespace: streaming
spec:
  scaleTargetRef: {name: main-compactor}
  minReplicaCount: 1  # the compactors themselves report the backlog
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          max(avg_over_time(lakestream_compaction_backlog_bytes{
            namespace="streaming", app_kubernetes_io_instance="main"}[5m]))
        threshold: "536870912"
