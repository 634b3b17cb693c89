# What runs today. `lakestream import strimzi -f` turns it into a Stream and a StreamUser.
apiVersion: kafka.strimzi.io/v1
kind: Kafka
metadata: {name: old, namespace: shop}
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
  name: orders
  namespace: shop
  labels: {strimzi.io/cluster: old}
spec:
  partitions: 6
  replicas: 3
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  name: checkout
  namespace: shop
  labels: {strimzi.io/cluster: old}
spec:
  authentication: {type: scram-sha-512}
  authorization:
    type: simple
    acls:
      - resource: {type: topic, name: orders}
        operations: [Describe, Read, Write]
      - resource: {type: group, name: checkout-, patternType: prefix}
        operations: [Read]
  quotas: {producerByteRate: 1048576}
