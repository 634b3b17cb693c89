apiVersion: lakestream.io/v1alpha1
kind: LakestreamCluster
metadata:
  name: main
  namespace: streaming
spec:
  objectStore:
    url: s3://example-lake/main
    region: eu-west-1
  metadataStore:
    urlSecretRef: {name: main-db-app, key: uri}
  # That URL has no sslmode, so each role is told below to verify the server against this CA.
  trustedCAs:
    - secretKeyRef: {name: main-db-ca, key: ca.crt}
  serviceAccount:
    annotations:
      # The role trusts the ServiceAccount streaming/main-lakestream.
      eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/lakestream-main
  # No replicas here: the autoscalers own both counts.
  broker:
    pod:
      env: [{name: PGSSLMODE, value: verify-full}]
      resources:
        requests: {cpu: "1", memory: 1Gi}
        limits: {memory: 1Gi}
  compactor:
    pod:
      env: [{name: PGSSLMODE, value: verify-full}]
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {memory: 4Gi}
  gc:
    gracePeriod: 24h  # also how far back a database restore is whole
    pod:
      env: [{name: PGSSLMODE, value: verify-full}]
  security:
    tls: {}
    authentication: SCRAM-SHA-512
  monitoring:
    podMonitor: {enabled: true}
  allowedNamespaces: [shop, finance]
