"""The Kafka wire protocol, its handlers, groups and authentication."""
