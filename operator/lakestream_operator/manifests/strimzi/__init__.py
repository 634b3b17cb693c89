"""Turns the KafkaTopics and KafkaUsers of Strimzi into Streams and StreamUsers."""
