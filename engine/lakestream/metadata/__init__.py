"""Runs transactions on the metadata store, and holds the SQL of the cluster and its logs."""
