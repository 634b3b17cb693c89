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
  serviceAccountTemplate:
    metadata:
      annotations:
        # The role trusts the ServiceAccount streaming/main-db, and reaches only the backups' bucket.
        eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/lakestream-main-db
  plugins:
    - name: barman-cloud.cloudnative-pg.io
      isWALArchiver: true  # the archive also gets the records that brokers store inline
      parameters: {barmanObjectName: main-db}
