# kind/deploy.sh creates the namespace, the two stores and their Secrets.
# `lakestream dev` ignores stores and pods, and keeps everything in one folder.
apiVersion: lakestream.io/v1alpha1
kind: LakestreamCluster
metadata:
  name: demo
  namespace: lakestream
spec:
  objectStore:
    url: s3://lake/demo
    endpoint: http://s3.lakestream.svc:8333
    externalEndpoint: http://localhost:8333
    region: us-east-1
    credentialsSecretRef: {name: s3}
  metadataStore:
    urlSecretRef: {name: demo-db-app, key: uri}
  # Short times, to see things happen. Leave them out in production.
  compactor:
    interval: 2s
  gc:
    interval: 5s
    gracePeriod: 20s
