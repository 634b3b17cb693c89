"""The values, errors and pure rules that the engine and the operator share. Nothing does I/O.

Here "the catalog" is the cluster's record of its streams, namespaces and users. An Iceberg catalog
or another place for tables is always called a "table catalog".
"""
