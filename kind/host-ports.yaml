# For kind only: opens Kafka, Iceberg REST and S3 on the node, with no TLS and no Kafka login.
apiVersion: v1
kind: Service
metadata: {name: host-kafka, namespace: lakestream}
spec:
  type: NodePort
  selector: {app.kubernetes.io/instance: demo, app.kubernetes.io/component: broker}
  ports:
    - {name: external, port: 9094, nodePort: 30094}
    - {name: http, port: 8080, nodePort: 30080}
---
apiVersion: v1
kind: Service
metadata: {name: host-s3, namespace: lakestream}
spec:
  type: NodePort
  selector: {app.kubernetes.io/name: s3}
  ports:
    - {port: 8333, nodePort: 30333}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: host, namespace: lakestream}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: demo, app.kubernetes.io/component: broker}
  ingress:
    - ports: [{port: 9094}, {port: 8080}]
