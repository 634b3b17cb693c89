apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: main-broker
  namespace: streaming
spec:
  scaleTargetRef: {apiVersion: lakestream.io/v1alpha1, kind: LakestreamCluster, name: main}
  minReplicas: 3
  maxReplicas: 12
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: main-compactor
  namespace: streaming
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: main-compactor}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
