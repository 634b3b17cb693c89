"""Checks who a caller is, on the Kafka ports and the HTTP port alike, and what a request may do."""
