apiVersion: v2
name: lakestream-operator
description: Diskless Kafka whose topics are also lakehouse tables
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [kafka, iceberg, delta, clickhouse, lakehouse]
