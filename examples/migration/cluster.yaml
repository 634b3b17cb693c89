# The cluster to move into. It allows the namespace in which Strimzi's topics and users are.
apiVersion: lakestream.io/v1alpha1
kind: LakestreamCluster
metadata: {name: next, namespace: streaming}
spec:
  objectStore: {url: "s3://lake/next", region: eu-west-1}
  metadataStore:
    urlSecretRef: {name: next-db-app, key: uri}
  allowedNamespaces: [kafka]
  security: {tls: {}, authentication: SCRAM-SHA-512}
