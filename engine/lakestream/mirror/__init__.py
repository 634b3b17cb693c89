"""Copies topics, group offsets and schemas from another Kafka cluster, at their own offsets."""
