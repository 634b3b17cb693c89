# Copies the Kafka of strimzi.yaml. docs/guides/migration.md has the steps, and makes the Secret.
apiVersion: lakestream.io/v1alpha1
kind: StreamMirror
metadata: {name: from-strimzi, namespace: streaming}
spec:
  clusterRef: {name: next}
  source:
    bootstrapServers: old-kafka-bootstrap.kafka.svc:9093
    tls: true
    caSecretRef: {name: old-kafka, key: ca.crt}
    sasl:
      mechanism: SCRAM-SHA-512
      username: lakestream-mirror
      credentialsSecretRef: {name: old-kafka}
  targetNamespace: kafka
