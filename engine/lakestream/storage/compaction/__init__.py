"""Rewrites WAL objects as Parquet, merges small files and compacts topics by key."""
