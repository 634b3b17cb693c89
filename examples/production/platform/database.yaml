# CloudNativePG writes the Secrets main-db-app and main-db-ca.
apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: main-db
  namespace: streaming
spec:
  instances: 3
  storage:
    size: 50Gi
  postgresql:
    # An acknowledged record survives a failover only if its commit reached a standby.
    synchronous: {method: any, number: 1}
