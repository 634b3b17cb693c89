"""Defines column types and converts parsed values to Arrow, for every format."""
