# What runs today. `lakestream import strimzi` turns it into imported.yaml.
apiVersion: kafka.strimzi.io/v1
kind: Kafka
metadata: {name: old, namespace: kafka}
spec:
  kafka:
    listeners:
      - {name: tls, port: 9093, type: internal, tls: true, authentication: {type: scram-sha-512}}
    authorization: {type: simple}
    config:
      log.retention.hours: 720
  entityOperator: {topicOperator: {}, userOperator: {}}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: payments
  namespace: kafka
  labels: {strimzi.io/cluster: old}
spec:
  partitions: 6
  replicas: 3
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  name: billing
  namespace: kafka
  labels: {strimzi.io/cluster: old}
spec:
  authentication: {type: scram-sha-512}
  authorization:
    type: simple
    acls:
      - resource: {type: topic, name: payments}
        operations: [Describe, Read, Write]
      - resource: {type: group, name: billing-, patternType: prefix}
        operations: [Read]
  quotas: {producerByteRate: 1048576}
