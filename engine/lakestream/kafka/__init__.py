"""Serves the Kafka protocol: `server` takes requests, `wire` decodes them, `handlers` respond."""
